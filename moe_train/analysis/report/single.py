"""The contents of one run's report."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from moe_train.analysis.report import experts
from moe_train.analysis.report.additions import Headline, additions_for
from moe_train.analysis.report.answers import shown_answers
from moe_train.analysis.report.charts import ALARM, Chart, Line, chart, color, shades, thinned
from moe_train.analysis.report.connections import connection_charts
from moe_train.analysis.report.heat_maps import COLORS, HeatMaps
from moe_train.analysis.report.history import History
from moe_train.analysis.report.on_policy import sample_charts, sampled_reward_chart
from moe_train.analysis.report.verdict import by_gravity, judge
from moe_train.checkpoint.dynamics import Dynamics, saved_dynamics
from moe_train.config.tree import to_yaml

_LAYERS_IN_LEGEND = 8
_HEADLINES = (
    Headline("val/loss", "validation loss"),
    Headline("val/reward", "reward"),
    Headline("train/reward", "reward of the samples"),
    Headline("train/loss", "training loss"),
    Headline("train/tokens", "tokens", "{:,.0f}"),
    Headline("train/tokens_per_sec", "tokens a second", "{:,.0f}"),
    Headline("moe/max_load", "busiest expert, of even", "{:.1f}\u00d7"),
    Headline("val/routing_drift", "routing drift", "{:.1%}"),
    Headline("val/accuracy", "accuracy", "{:.1%}"),
    Headline("val/copy_accuracy", "of copying", "{:.1%}"),
    Headline("paths/cost", "path cost", "{:.2f}"),
)


def single_page(run: History, maps: HeatMaps | None) -> dict[str, Any]:
    alarms = by_gravity(run.status.alarms) if run.status else []
    active = [alarm for alarm in alarms if alarm.cleared_step is None]
    troubled = {alarm.layer for alarm in active if alarm.layer is not None}
    marks = [alarm.first_step for alarm in alarms]
    steps = saved_dynamics(run.folder)
    dynamics = Dynamics(run.folder, steps[-1]) if steps else None
    return {
        "title": run.name,
        "verdict": judge(run),
        "alarms": alarms,
        "rollbacks": run.status.rollbacks if run.status else [],
        "headlines": dict(_headlines(run)),
        "training": list(_training_charts(run, marks)),
        "answers": shown_answers(run.folder),
        "routing": list(_routing_charts(run, marks, troubled)),
        "connections": list(connection_charts(dynamics, run.config)) if dynamics else [],
        "heat_maps": _heat_map_images(maps, troubled) if maps else [],
        "maps": maps,
        "has_baseline": run.has_baseline,
        "scale": ", ".join(COLORS),
        "probed_step": steps[-1] if steps else None,
        "specialisations": experts.specialisations(dynamics) if dynamics else [],
        "samples": experts.samples(dynamics, troubled) if dynamics else [],
        "config": to_yaml(run.config.model_dump(mode="json")),
    }


def _heat_map_images(maps: HeatMaps, troubled: set[int]) -> list[tuple[int, str, bool]]:
    layers = enumerate(maps.loads.layers)
    return [(layer, maps.image(place), layer in troubled) for place, layer in layers]


def _headlines(run: History) -> Iterator[tuple[str, str]]:
    """Yield the labels and values at the top of the page."""
    for stage in run.config.stages:
        yield f"from step {stage.step:,}", str(stage)
    shown = set(run.series)
    if run.config.objective.reward:  # whose losses say nothing that the rewards do not
        shown -= {"train/loss", "val/loss"}
    for metric, label in {"val/loss": "validation loss", "val/reward": "reward"}.items():
        if metric in shown:
            steps, values = run.series[metric]
            if steps[0] == 0 and run.step > 0:
                yield f"{label} at step 0", f"{values[0]:.3f}"
    averaged = {
        "train/tokens_per_sec": run.tokens_per_sec,
        "moe/max_load": run.settled("moe/max_load"),
    }
    for metric, label, template in (*_HEADLINES, *additions_for(run.config).headlines):
        if metric in shown:
            value = averaged.get(metric, run.last(metric))
            yield label, template.format(value) if math.isfinite(value) else "not finite"


def _lines(run: History, pattern: str) -> list[Line]:
    """Return a line for each metric that matches, labelled by the pattern's group."""
    matches = filter(None, (re.fullmatch(pattern, metric) for metric in run.series))
    return [
        thinned(match[1], color(number), *run.series[match.string])
        for number, match in enumerate(matches)
    ]


def _training_charts(run: History, marks: list[int]) -> Iterator[Chart]:
    if "train/reward" in run.series:
        yield sampled_reward_chart(run, marks)
    else:
        yield from _loss_charts(run, marks)
    yield from sample_charts(run, marks)
    if norms := _lines(run, "grad/((?!total).*)"):
        yield chart("Gradient norm by component", "Before clipping.", norms, marks=marks, log=True)
    yield from additions_for(run.config).training_charts(run, marks)


def _loss_charts(run: History, marks: list[int]) -> Iterator[Chart]:
    dotted = " Dotted red lines mark where alarms began." if marks else ""
    losses = [line._replace(label="training") for line in _lines(run, "(train)/loss")]
    if "val/loss" in run.series:
        losses.append(thinned("validation", color(1), *run.series["val/loss"], dots=True))
    if losses:
        yield chart("Loss", f"{additions_for(run.config).loss_note}{dotted}", losses, marks=marks)
    if {"val/reward", "val/answers_cut_off"} <= run.series.keys():
        yield _reward_chart(run, marks)


def _reward_chart(run: History, marks: list[int]) -> Chart:
    lines = [thinned("mean reward", color(1), *run.series["val/reward"], dots=True)]
    note = "Of the model's greedy answers to validation rows."
    steps, shares = run.series["val/answers_cut_off"]
    if shares.any():
        lines.append(thinned("share cut off", ALARM, steps, shares, dots=True))
        note += " Some were cut off by the limit of tokens, and scored as they stood."
    return chart("Reward", note, lines, marks=marks)


def _routing_charts(run: History, marks: list[int], troubled: set[int]) -> Iterator[Chart]:
    draw = partial(chart, marks=marks)
    if lines := _layer_lines(run, "max_load", troubled):
        pools = run.config.model.moe.pools()
        most = max((pool.experts / pool.top_k for pool in pools), default=1)
        note = f"Its share over an even one: 1 is balanced, and about {most:.3g} is collapsed."
        if run.has_baseline:
            note = "Its share over an even one. A trained router is uneven: look for a rise."
        top = max(1.05 * most, *(max(line.y) for line in lines))
        yield draw("Busiest expert", note, lines, limits=(0.9, top))
    if lines := _layer_lines(run, "entropy", troubled):
        note = "1 is a router that cannot decide, and 0 one that is certain."
        yield draw("Router entropy", note, lines, limits=(-0.02, 1.02))
    drifts = {"each step": "moe/drift", "validation": "val/routing_drift"}
    if lines := [
        thinned(label, color(number), *run.series[name], dots=label == "validation")
        for number, (label, name) in enumerate(drifts.items())
        if name in run.series
    ]:
        note = "The share of the load that has moved to other experts. A step's includes noise."
        yield draw("Routing drift", note, lines, limits=(0, None))
    if lines := _lines(run, "paths/share_(.*)"):
        yield draw("Path shares", "Of the tokens, over all layers.", lines, limits=(0, None))
    if lines := _lines(run, "paths/(cost)"):
        note = f"The budget is {run.config.model.paths.budget:g}."
        yield draw("Mean path cost", note, lines, limits=(0, None))
    yield from additions_for(run.config).routing_charts(run, marks)
    if "moe/experts_per_token" in run.series:
        steps, counts = run.series["moe/experts_per_token"]
        if counts.min() < counts.max():
            lines = [thinned("", color(0), steps, counts)]
            yield draw("Experts per token", "The mean over layers.", lines, limits=(0, None))


def _layer_lines(run: History, metric: str, troubled: set[int]) -> list[Line]:
    """Return a line for each layer. Those with an alarm are red, and are drawn last."""
    lines = _lines(run, rf"moe/layer_(\d+)/{metric}")
    every = math.ceil(len(lines) / _LAYERS_IN_LEGEND)
    styled = []
    for number, (line, shade) in enumerate(zip(lines, shades(len(lines)), strict=True)):
        alarmed = int(line.label) in troubled
        label = f"layer {line.label}" if alarmed or number % every == 0 else ""
        styled.append(line._replace(label=label, color=ALARM if alarmed else shade, band=None))
    return sorted(styled, key=lambda line: line.color == ALARM)

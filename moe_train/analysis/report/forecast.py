"""What runs of several `size` budgets say about a larger one."""

import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from moe_train.analysis.report.charts import Chart, Line, chart, color, shades
from moe_train.analysis.report.comparison import Entry
from moe_train.analysis.report.measure import BITS_PER_BYTE
from moe_train.analysis.scaling import (
    COVERAGE,
    FEWEST_BUDGETS,
    IsoFlop,
    Law,
    Prediction,
    Scaling,
    Trial,
    as_flops,
)
from moe_train.config.size import steps_for

_USUAL_REACH = 5  # times the largest budget


class Forecast(NamedTuple):
    isoflops: list[IsoFlop]
    law: Law
    prediction: Prediction
    command: str  # that trains the predicted run

    @property
    def headline(self) -> str:
        flops, depth, bits, low, high = self.prediction
        return (
            f"At {as_flops(flops)} FLOPs, expect {bits:.3f} bits per byte ({COVERAGE:.0%} "
            f"interval: {low:.3f} to {high:.3f}) from depth {depth}."
        )

    @property
    def caveats(self) -> list[str]:
        caveats = ["The prediction holds only while the run repeats no text."]
        losses = [curve.best.loss for curve in self.isoflops]
        if losses != sorted(losses, reverse=True):
            caveats.append(
                "A larger budget did worse than a smaller one, so the fit is not to be trusted: "
                "use more text, more seeds, or budgets that are further apart."
            )
        if edges := [curve for curve in self.isoflops if not curve.is_bracketed]:
            budgets = ", ".join(as_flops(curve.flops) for curve in edges)
            caveats.append(
                f"At {budgets} FLOPs the best depth is the first or the last that was tried, so "
                "another may be better: add it to size.depth."
            )
        return caveats

    @property
    def charts(self) -> list[Chart]:
        return [self._isoflop_chart(), self._law_chart()]

    def _isoflop_chart(self) -> Chart:
        curves = self.isoflops
        lines = []
        for curve, shade in zip(curves, shades(len(curves)), strict=True):
            depths, losses = np.array([(trial.depth, trial.loss) for trial in curve.trials]).T
            lines.append(Line(f"{as_flops(curve.flops)} FLOPs", shade, depths, losses, dots=True))
        return chart(
            "IsoFLOP curves", "Bits per byte against size, at each budget.", lines, "depth"
        )

    def _law_chart(self) -> Chart:
        budgets, losses = np.array([(trial.flops, trial.loss) for trial in self.law.trials]).T
        target = self.prediction
        span = np.geomspace(budgets[0], max(target.flops, budgets[-1]), 50)
        fitted, low, high = self.law.losses(span)
        lines = [
            Line("the fit", color(1), span, fitted, (low, high)),
            Line("the runs that it is fitted to", color(0), budgets, losses, dots=True),
            Line("predicted", color(5), np.array([target.flops]), np.array([target.bits_per_byte])),
        ]
        return chart("Scaling law", f"Bits per byte = {self.law}.", lines, "FLOPs", log_x=True)


def _saved_config(entry: Entry) -> Sequence[str]:
    return str(entry.runs[0].folder.config), "run.dir=null", "run.name=null"


def forecast(
    entries: Sequence[Entry],
    flops: float | None = None,
    arguments_of: Callable[[Entry], Sequence[str]] = _saved_config,
) -> Forecast | None:
    """Return None unless enough budgets have finished. The entries share a validation text.

    Args:
        flops: the budget to predict.
        arguments_of: gives the arguments of `train` for an entry, but for its size.
    """
    sized = [(trial, entry) for entry in entries if (trial := _as_trial(entry))]
    if len({trial.flops for trial, _ in sized}) < FEWEST_BUDGETS:
        return None
    scaling = Scaling([trial for trial, _ in sized])
    prediction, law = scaling.predict(flops or _USUAL_REACH * scaling.isoflops[-1].flops)
    model = next(entry for trial, entry in sized if trial is law.trials[-1])
    size = f"size.flops={as_flops(prediction.flops)}", f"size.depth={prediction.depth}"
    command = shlex.join(["moe-train", "train", *arguments_of(model), *size])
    return Forecast(scaling.isoflops, law, prediction, command)


def _as_trial(entry: Entry) -> Trial | None:
    run = entry.runs[0]
    losses = entry.last_values(BITS_PER_BYTE.metric)
    config = run.config
    size = config.size
    spent = run.spent("FLOPs", np.array([run.step]))
    if not (entry.complete and size.is_set and losses and spent):
        return None
    if size.flops and run.step == steps_for(size, config.model, config.data, config.train):
        return Trial(size.flops, config.model.layers, losses)
    return Trial(spent.item(), config.model.layers, losses)  # another key has set its length

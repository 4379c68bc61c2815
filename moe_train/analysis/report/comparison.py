"""Several runs side by side. Those that differ only in their seeds count as one config."""

import json
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from moe_train.analysis.report.charts import Chart, Line, chart, color, thinned
from moe_train.analysis.report.history import History
from moe_train.analysis.report.measure import LOSS, Measure
from moe_train.analysis.report.verdict import Verdict, judge
from moe_train.config.tree import flatten
from moe_train.tracking.status import PRUNED

# They change neither the model nor what it learns from.
_INCIDENTAL = (
    "run.dir",
    "run.name",
    "run.seed",
    "run.resume",
    "run.timeout",
    "data.seed",
    "log.",
    "checkpoint.",
    "dynamics.",
)
NOT_RANKED = (
    "The runs differ in their validation text, tokenizer or objective, and share no metric that "
    "compares, so they are not ranked."
)
_LEVELS = ("bad", "warn", "unknown", "good")


class Entry(NamedTuple):
    label: str
    runs: list[History]
    color: str
    metric: str  # by which it is scored

    def last_values(self, metric: str) -> list[float]:
        """Give the metric's last value in each run that went the distance, or else in any."""
        whole = [run for run in self.runs if is_complete(run)] or self.runs
        return [value for run in whole if math.isfinite(value := run.last(metric))]

    def mean(self, metric: str) -> float:
        values = self.last_values(metric)
        return statistics.fmean(values) if values else math.nan

    @property
    def scores(self) -> list[float]:
        return self.last_values(self.metric)

    @property
    def score(self) -> float:
        return self.mean(self.metric)

    @property
    def spread(self) -> float:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else math.nan

    @property
    def complete(self) -> bool:
        return bool(self.scores) and any(map(is_complete, self.runs))

    @property
    def verdict(self) -> Verdict:
        return min(map(judge, self.runs), key=lambda verdict: _LEVELS.index(verdict.level))

    @property
    def tokens(self) -> float:
        return statistics.fmean(run.last("train/tokens") for run in self.runs)

    @property
    def tokens_per_sec(self) -> float:
        return statistics.fmean(run.tokens_per_sec for run in self.runs)

    @property
    def max_load(self) -> float:
        return statistics.fmean(run.settled("moe/max_load") for run in self.runs)


def is_complete(run: History) -> bool:
    status = run.status
    return status is None or (status.outcome == "finished" and status.reason != PRUNED)


def settings_of(runs: list[History]) -> tuple[list[dict[str, Any]], list[str]]:
    """Each run's, but for the incidental ones, and the keys in which they differ."""
    whole = (flatten(run.config.model_dump(mode="json")) for run in runs)
    settings = [{k: v for k, v in own.items() if not k.startswith(_INCIDENTAL)} for own in whole]
    every = dict.fromkeys(key for own in settings for key in own)
    return settings, [key for key in every if len({str(own.get(key)) for own in settings}) > 1]


def ranked(
    runs: list[History], measure: Measure | None, labels: list[str] | None = None
) -> list[Entry]:
    """Put the best first or, without a measure, keep their order.

    Without a label for each run, the entries' labels say what differs.
    """
    metric = (measure or LOSS).metric
    settings, varied = settings_of(runs)
    keys = labels or [json.dumps(own, sort_keys=True) for own in settings]
    groups = {key: [n for n, own in enumerate(keys) if own == key] for key in keys}
    entries = []
    for key, members in groups.items():
        own, names = settings[members[0]], [runs[n].name for n in members]
        label = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
        if 0 < len(varied) <= 3:
            label += f" ({', '.join(f'{name}={own.get(name)}' for name in varied)})"
        entries.append(Entry(key if labels else label, [runs[n] for n in members], "", metric))
    if measure:
        entries.sort(key=lambda entry: measure.cost(entry.score) if entry.scores else math.inf)
    entries.sort(key=lambda entry: not entry.complete)
    return [entry._replace(color=color(number)) for number, entry in enumerate(entries)]


def comparison_page(
    entries: list[Entry], measure: Measure | None, failures: dict[str, str]
) -> dict[str, Any]:
    runs = [run for entry in entries for run in entry.runs]
    verdicts = [(run.name, judge(run)) for run in runs]
    settings, varied = settings_of([entry.runs[0] for entry in entries])
    return {
        "differences": {key: [as_text(own.get(key)) for own in settings] for key in varied},
        "title": f"Comparison of {len(runs)} runs",
        "headline": _headline(entries, measure) if measure else NOT_RANKED,
        "measured": (measure or LOSS).title,
        "entries": entries,
        "failures": failures,
        "troubled": [(name, own) for name, own in verdicts if own.level in ("bad", "warn")],
        "charts": list(_charts(entries[:10], measure or LOSS)),
    }


def as_text(value: Any) -> str:
    """As an override would spell it, without the keys that are left out."""
    if isinstance(value, dict):
        pairs = (f"{key}: {as_text(own)}" for key, own in value.items() if own is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _headline(entries: list[Entry], measure: Measure) -> str:
    if not entries or not entries[0].scores:
        return f"No run has logged its {measure.title} yet."
    best, *others = entries
    extreme = "Highest" if measure.higher_is_better else "Lowest"
    lead = f"{extreme} {measure.title}: {best.label}, at {best.score:.3f}."
    if not others or not others[0].complete:
        return lead
    if min(len(best.scores), len(others[0].scores)) < 2:
        gap = abs(others[0].score - best.score)
        return f"{lead} With one seed, its lead of {gap:.3f} may be chance."
    if max(map(measure.cost, best.scores)) >= min(map(measure.cost, others[0].scores)):
        return f"{lead} The seeds do not separate it from {others[0].label}."
    return f"{lead} Each of its seeds beats each of the next best's."


def _charts(entries: list[Entry], measure: Measure) -> Iterator[Chart]:
    note = "The mean over seeds, in a band from the lowest to the highest."
    for unit, what in {"tokens": "tokens", "FLOPs": "FLOPs", "seconds": "training time"}.items():
        if lines := [line for entry in entries if (line := _line(entry, measure.metric, unit))]:
            yield chart(f"{measure.title.capitalize()} against {what}", note, lines, unit)
    titles = {"train/loss": "Training loss", "moe/max_load": "Busiest expert, over an even share"}
    for metric, title in titles.items():
        if lines := [line for entry in entries if (line := _line(entry, metric, "tokens"))]:
            yield chart(title, note, lines, "tokens")


def _line(entry: Entry, metric: str, unit: str) -> Line | None:
    """At the steps of its longest run, over the runs that reached each."""
    runs = [run for run in entry.runs if metric in run.series]
    if not runs:
        return None
    longest = max(runs, key=lambda run: run.series[metric][0][-1])
    steps = longest.series[metric][0]
    reached = [run for run in runs if run.step >= steps[-1]]
    spent = [x for run in reached if (x := run.spent(unit, steps)) is not None]
    if not spent:
        return None
    values = np.ma.masked_invalid(
        [np.interp(steps, *run.series[metric], right=math.nan) for run in runs]
    )
    x = np.mean(spent, 0)
    mean, low, high = (
        thinned(entry.label, entry.color, x, y.filled(math.nan), metric.startswith("val/"))
        for y in (values.mean(0), values.min(0), values.max(0))
    )
    return mean._replace(band=(low.y, high.y) if len(runs) > 1 else None)

"""Compares several runs. Those that differ only in their seeds count as one config."""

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
_ENTRIES_CHARTED = 10


class Entry(NamedTuple):
    """One config in a comparison, with its run for each seed."""

    label: str
    runs: list[History]
    color: str
    metric: str  # by which it is scored

    def last_values(self, metric: str) -> list[float]:
        """Return the metric's last value in each complete run or, if there is none, in all."""
        counted = [run for run in self.runs if is_complete(run)] or self.runs
        return list(filter(math.isfinite, (run.last(metric) for run in counted)))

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


def comparable_settings(run: History) -> dict[str, Any]:
    """Return a run's settings by their dotted keys, without the incidental ones."""
    settings = flatten(run.config.model_dump(mode="json"))
    return {key: value for key, value in settings.items() if not key.startswith(_INCIDENTAL)}


def varied_keys(all_settings: list[dict[str, Any]]) -> list[str]:
    """Return the keys whose values are not the same in all the settings."""
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({str(settings.get(key)) for settings in all_settings}) > 1]


def _label(runs: list[History], varied: list[str]) -> str:
    """Name the runs of one config and, if they are few, the settings that set it apart."""
    label = ", ".join(run.name for run in runs[:3])
    if len(runs) > 3:
        label += ", ..."
    if 0 < len(varied) <= 3:
        settings = comparable_settings(runs[0])
        label += f" ({', '.join(f'{key}={settings.get(key)}' for key in varied)})"
    return label


def ranked(
    runs: list[History], measure: Measure | None, labels: list[str] | None = None
) -> list[Entry]:
    """Group the runs by config, with the best first or, without a measure, in their order.

    Without a label for each run, the entries' labels say what differs.
    """
    all_settings = list(map(comparable_settings, runs))
    keys = labels or [json.dumps(settings, sort_keys=True) for settings in all_settings]
    groups: dict[str, list[History]] = {}
    for key, run in zip(keys, runs, strict=True):
        groups.setdefault(key, []).append(run)
    varied = varied_keys(all_settings)
    entries = [
        Entry(key if labels else _label(members, varied), members, "", (measure or LOSS).metric)
        for key, members in groups.items()
    ]
    if measure:
        entries.sort(key=lambda entry: measure.cost(entry.score) if entry.scores else math.inf)
    entries.sort(key=lambda entry: not entry.complete)
    return [entry._replace(color=color(number)) for number, entry in enumerate(entries)]


def comparison_page(
    entries: list[Entry], measure: Measure | None, failures: dict[str, str]
) -> dict[str, Any]:
    runs = [run for entry in entries for run in entry.runs]
    verdicts = [(run.name, judge(run)) for run in runs]
    all_settings = [comparable_settings(entry.runs[0]) for entry in entries]
    return {
        "differences": {
            key: [as_text(settings.get(key)) for settings in all_settings]
            for key in varied_keys(all_settings)
        },
        "title": f"Comparison of {len(runs)} runs",
        "headline": _headline(entries, measure) if measure else NOT_RANKED,
        "measured": (measure or LOSS).title,
        "entries": entries,
        "failures": failures,
        "troubled": [
            (name, verdict) for name, verdict in verdicts if verdict.level in ("bad", "warn")
        ],
        "charts": list(_charts(entries[:_ENTRIES_CHARTED], measure or LOSS)),
    }


def as_text(value: Any) -> str:
    """Return a value as an override would spell it, without the keys that are left out."""
    if isinstance(value, dict):
        pairs = (f"{key}: {as_text(item)}" for key, item in value.items() if item is not None)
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
    second = others[0]
    if min(len(best.scores), len(second.scores)) < 2:
        gap = abs(second.score - best.score)
        return f"{lead} With one seed, its lead of {gap:.3f} may be chance."
    if max(map(measure.cost, best.scores)) >= min(map(measure.cost, second.scores)):
        return f"{lead} The seeds do not separate it from {second.label}."
    return f"{lead} Each of its seeds beats each of the next best's."


def _charts(entries: list[Entry], measure: Measure) -> Iterator[Chart]:
    note = "The mean over seeds, in a band from the lowest to the highest."
    measured = measure.title.capitalize()
    for title, metric, unit in [
        (f"{measured} against tokens", measure.metric, "tokens"),
        (f"{measured} against FLOPs", measure.metric, "FLOPs"),
        (f"{measured} against training time", measure.metric, "seconds"),
        ("Training loss", "train/loss", "tokens"),
        ("Busiest expert, over an even share", "moe/max_load", "tokens"),
    ]:
        lines = [line for entry in entries if (line := _line(entry, metric, unit))]
        if lines:
            yield chart(title, note, lines, unit)


def _line(entry: Entry, metric: str, unit: str) -> Line | None:
    """Return the mean at the steps of the entry's longest run, over the runs that reached each."""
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

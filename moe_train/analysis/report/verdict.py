"""Sums up a run's health in one line."""

import math
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from moe_train.analysis.report.history import History
from moe_train.config.diagnostics import AlarmKind
from moe_train.diagnostics.symptoms import numbered
from moe_train.tracking.status import Alarm

_GRAVITY = {kind: place for place, kind in enumerate(get_args(AlarmKind))}


class Verdict(NamedTuple):
    level: Literal["good", "warn", "bad", "unknown"]
    word: str
    headline: str
    progress: str
    quotes_an_error: bool = False  # in its headline. An error may quote the user's data


def by_gravity(alarms: list[Alarm]) -> list[Alarm]:
    """Return the active alarms first, and among those the gravest kinds and then the earliest."""

    def order(alarm: Alarm) -> tuple[bool, float, int]:
        is_over = alarm.cleared_step is not None
        return is_over, _GRAVITY.get(alarm.kind, math.inf), alarm.first_step

    return sorted(alarms, key=order)


def judge(run: History) -> Verdict:
    status = run.status
    progress = _progress(run)
    if status is None:
        return Verdict("unknown", "Not watched", "This run has no record of alarms", progress)
    alarms = by_gravity(status.alarms)
    active = [alarm for alarm in alarms if alarm.cleared_step is None]
    if status.outcome == "failed":
        return Verdict("bad", "Failed", status.reason or "", progress, quotes_an_error=True)
    if active:
        return Verdict("bad", "Unhealthy", _headline(active), progress)
    if "train/loss" not in run.series:
        return Verdict("unknown", "Too early to say", "No step has been logged yet", progress)
    if not math.isfinite(run.last("train/loss")):
        return Verdict("bad", "Unhealthy", "The last loss is not finite", progress)
    if status.rollbacks:
        cause = status.rollbacks[0].cause
        headline = f"Rolled back {len(status.rollbacks)} time(s), first after {cause}"
        return Verdict("warn", "Recovered", headline, progress)
    if alarms:
        return Verdict("warn", "Recovered", f"Now over: {_headline(alarms).lower()}", progress)
    ignored = ", ".join(run.config.alarms.ignore)
    quiet = "No alarm was raised" + (f", with these ignored: {ignored}" if ignored else "")
    if status.has_baseline:
        quiet += ". The routers were trained before, and are judged against how they began"
    word = "Healthy" if status.outcome == "finished" else "Healthy so far"
    return Verdict("good", word, quiet, progress)


def _headline(alarms: list[Alarm]) -> str:
    first = alarms[0]
    alike = [alarm for alarm in alarms if alarm.kind == first.kind]
    layers = sorted({alarm.layer for alarm in alike if alarm.layer is not None})
    where = f" in {numbered('layer', layers)}" if layers else ""
    others = f", and {len(alarms) - len(alike)} other alarm(s)" if len(alarms) > len(alike) else ""
    kind = first.kind.replace("_", " ").capitalize()
    return f"{kind}{where}, from step {first.first_step:,}{others}"


def _progress(run: History) -> str:
    status = run.status
    reached = f"step {run.step:,}" + (f" of {status.steps:,}" if status else "")
    if status is None or status.outcome is None:
        written = datetime.fromtimestamp(run.folder.metrics.stat().st_mtime, UTC)
        state = "Still running, or killed. " if status else ""
        return f"{state}Last logged {reached}, at {written:%Y-%m-%d %H:%M} UTC."
    if status.outcome == "failed":
        return f"Last logged {reached}."
    if status.reason:
        return f"Stopped at {reached}: {status.reason}."
    return f"Finished all {status.steps:,} steps."

"""Runs a sweep's trials one after another, and ranks them."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from moe_train.analysis.report.comparison import Entry, comparison_page, ranked
from moe_train.analysis.report.forecast import Forecast, forecast
from moe_train.analysis.report.history import History, read_history
from moe_train.analysis.report.measure import LOSS, Measure, shared_measure
from moe_train.analysis.report.writer import write_reports
from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError, UserError
from moe_train.extras import import_extra
from moe_train.tools.sweep.claim import claim_sweep
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.tools.sweep.space import Point
from moe_train.tools.sweep.trials import Callbacks, run_trial
from moe_train.tracking.feed import finish_sweep
from moe_train.tracking.mlflow_destination import child_environment
from moe_train.tracking.notices import showing_notices
from moe_train.tracking.trackers import check_trackers, chosen_trackers

logger = logging.getLogger(__name__)


class Ranked(NamedTuple):
    label: str
    loss: float  # on the validation text, the mean over seeds
    spread: float  # the standard deviation of the score over seeds; NaN for one
    complete: bool  # False if it was pruned, or failed
    health: str
    runs: list[Path]
    tokens_per_sec: float  # over all steps
    max_load: float  # over the last tenth of them; NaN for a dense model
    score: float  # the mean of the sweep's metric or, without one, the loss


class SweepResult(NamedTuple):
    dir: Path
    ranking: list[Ranked]
    failures: dict[str, str]  # by trial
    report: Path
    metric: str | None  # that ranks the trials. None if they have none that compares
    forecast: Forecast | None  # of a larger run, if enough budgets in `size` have finished


def run_sweep(plan: SweepPlan) -> SweepResult:
    search = import_extra("moe_train.tools.sweep.search", "search").search if plan.trials else None
    check_trackers(plan.base.log)
    measure = _measure_of(plan)
    runs: list[tuple[str, History]] = []
    failures: dict[str, str] = {}
    unstarted: dict[str, str] = {}
    points: dict[str, Point] = {}  # by label

    def train(point: Point, seed: int, callbacks: Callbacks) -> str | None:
        name = f"{point.label}, seed {seed}"
        points[point.label] = point
        folder = RunFolder(plan.trial_folder(point, seed))
        logger.info("%s: in %s", name, folder.path)
        if failure := run_trial(plan, point, seed, callbacks):
            failures[name] = failure
            logger.warning("%s failed: %s", name, failure)
        if folder.metrics.exists():
            runs.append((point.label, read_history(folder.path)))
        elif failure:
            unstarted[name] = failure
        if not failure:
            _log_score(name, runs[-1][1], measure or LOSS)
        return failure

    with showing_notices(), patch.dict(os.environ, child_environment()), ExitStack() as held:
        plan = claim_sweep(plan, measure, held)
        _log_dashboards(plan)
        for point in plan.points():  # now, and not after the hours that the others may take
            if fault := plan.fault(point):
                logger.warning("%s will fail: %s", point.label, fault)
        if search:
            search(plan, measure, train)
        for seed in range(plan.base.run.seed, plan.base.run.seed + plan.seeds):
            for point in plan.points():
                train(point, seed, {})
        histories = [run for _, run in runs]
        entries = ranked(histories, measure, [label for label, _ in runs])
        outlook = measure and forecast(
            entries, plan.predict, lambda entry: plan.arguments_but_size(points[entry.label])
        )
        page = comparison_page(entries, measure, unstarted) | {"forecast": outlook}
        report = write_reports("comparison.html", page, RunFolder(plan.folder))
        if tracked := [run for run in histories if run.config.log.mlflow]:
            finish_sweep(tracked[0].folder)
    if not any(entry.complete for entry in entries):
        raise TrainingError(
            f"no trial finished; see {report}. The first failure: "
            f"{next(iter(failures.values()), 'none')}"
        )
    ranking = list(map(_as_ranked, entries))
    if plan.predict and not outlook:
        logger.warning("too few budgets have finished on one validation text to predict another")
    metric = measure.metric if measure else None
    return SweepResult(plan.folder, ranking, failures, report, metric, outlook)


def _measure_of(plan: SweepPlan) -> Measure | None:
    if plan.metric:
        return Measure.named(plan.metric)
    points = (point for point in plan.corners() if plan.fault(point) is None)
    measure = shared_measure([plan.trial_config(point) for point in points])
    if measure is None and plan.trials:
        raise UserError(
            "the trials would differ in their validation text, tokenizer or objective, so their "
            "losses cannot steer a search; give them one data.val, or name a metric with --metric"
        )
    return measure


def _log_dashboards(plan: SweepPlan) -> None:
    """Say how to watch the trials, whose own output goes to their folders."""
    any_trial = RunFolder(plan.folder / "trial")
    for tracker in chosen_trackers(plan.base.log):
        link = tracker.how_to_open(any_trial) or "each trial's console.log has its link"
        logger.info("%s: %s", tracker.title, link)


def _log_score(name: str, run: History, measure: Measure) -> None:
    if measure.metric not in run.series:
        logged = ", ".join(metric for metric in run.series if metric.startswith("val/"))
        raise UserError(f"{name} logged no {measure.metric}; give --metric one of {logged}")
    logger.info("%s: %s %.4f", name, measure.title, run.last(measure.metric))


def _as_ranked(entry: Entry) -> Ranked:
    return Ranked(
        label=entry.label,
        loss=entry.mean(LOSS.metric),
        spread=entry.spread,
        complete=entry.complete,
        health=entry.verdict.word,
        runs=[run.folder.path for run in entry.runs],
        tokens_per_sec=entry.tokens_per_sec,
        max_load=entry.max_load,
        score=entry.score,
    )

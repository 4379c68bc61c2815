"""Chooses trials with Optuna, and prunes those that fall behind."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from moe_train.analysis.report.history import read_history
from moe_train.analysis.report.measure import Measure
from moe_train.seeds import derive_seed
from moe_train.tools.sweep.plan import SweepPlan
from moe_train.tools.sweep.space import Point, Range, point_at
from moe_train.tools.sweep.trials import Callbacks
from moe_train.tracking.status import PRUNED
from moe_train.training.callbacks.callback import Callback, Run

_RANDOM_TRIALS = 5
_UNPRUNED_TRIALS = 3


def search(
    plan: SweepPlan, measure: Measure, train: Callable[[Point, int, Callbacks], str | None]
) -> None:
    """Train the trials that Optuna chooses. Its study is a file, so a search can resume."""
    seed = plan.base.run.seed
    for number in range(plan.trials or 0):
        # A sampler for each trial, so that a resume draws what an unbroken search would.
        study = _study(plan.folder, derive_seed(seed, number) % 2**32)
        is_new = number >= len(study.trials)
        trial = study.ask(dict(_distributions(plan))) if is_new else study.trials[number]
        point = point_at({key: trial.params[key] for key in plan.space}, plan.cases)
        point = point._replace(label=f"{number + 1}: {point.label}")
        failure = train(point, seed, {"pruning": _Pruning(plan.folder, number, measure)})
        if study.trials[number].state != TrialState.RUNNING:
            continue
        run = None if failure else read_history(plan.trial_folder(point, seed))
        if run is None or not math.isfinite(value := run.last(measure.metric)):
            study.tell(number, state=TrialState.FAIL)
        elif run.status and run.status.reason == PRUNED:
            study.tell(number, state=TrialState.PRUNED)
        else:
            study.tell(number, measure.cost(value))


def _study(folder: Path, seed: int = 0) -> Any:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        study_name="sweep",
        storage=JournalStorage(JournalFileBackend(str(folder / "optuna.log"))),
        sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
        load_if_exists=True,
    )


def _distributions(plan: SweepPlan) -> Iterator[tuple[str, Any]]:
    kinds = optuna.distributions
    for key, values in plan.space.items():
        if not isinstance(values, Range):
            yield key, kinds.CategoricalDistribution(values)
        elif values.whole:
            yield key, kinds.IntDistribution(int(values.low), int(values.high), values.log)
        else:
            yield key, kinds.FloatDistribution(values.low, values.high, values.log)


class _Pruning(Callback):
    def __init__(self, folder: Path, number: int, measure: Measure) -> None:
        self._folder = folder
        self._number = number
        self._measure = measure

    def on_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        if self._measure.metric not in metrics:  # the sweep says so once the trial has ended
            return
        cost = self._measure.cost(metrics[self._measure.metric])
        if run.rank == 0 and self._report(run.step, cost) and run.step < run.steps:
            run.stop(PRUNED)

    def _report(self, step: int, cost: float) -> bool:
        study = _study(self._folder)
        stored = study.trials[self._number]
        if stored.state != TrialState.RUNNING:  # one that failed, and is being tried again
            return False
        trial = optuna.Trial(study, stored._trial_id)
        if step not in stored.intermediate_values:
            trial.report(cost, step)
        return bool(trial.should_prune())

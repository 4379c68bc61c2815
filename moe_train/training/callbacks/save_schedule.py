"""Decides at which steps a run saves, and which checkpoints it keeps."""

import time
from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.engines.distributed.ranks import Ranks
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.callbacks.evaluation import Evaluation


class SaveSchedule(Callback):
    """A run keeps its last regular checkpoints, its best, and any that must stay for good."""

    def __init__(self, evaluation: Evaluation, ranks: Ranks) -> None:
        self._evaluation = evaluation
        self._ranks = ranks
        self.best_step: int | None = None  # None without `checkpoint.keep_best`
        self._regular_steps: list[int] = []
        self._permanent_steps: set[int] = set()
        self._is_overdue = False
        self._saved_at = time.monotonic()

    def plan_first_save(self, run: Run) -> bool:
        """Return whether to save before the first step, for a rollback to have somewhere to go."""
        if run.step > 0 or not run.config.recovery.max_rollbacks:
            return False
        if self._ranks.on_first(lambda: saved_steps(RunFolder(run.dir))):
            return False
        self._regular_steps = [0]
        return True

    def plan_save(self, run: Run, result: StepResult) -> bool:
        """Update which checkpoints to keep, and return whether this step gets a regular one."""
        settings = run.config.checkpoint
        self.best_step = self._evaluation.best_step if settings.keep_best else None
        if run.is_due(settings.every) or self._has_waited(settings.every_minutes):
            self._is_overdue = True
        is_last = run.step == run.steps or run.stopping
        # A save waits out skipped steps, so that it does not push out the last good checkpoint.
        if not (is_last or (self._is_overdue and result.applied)):
            return False
        self._is_overdue = False
        self._saved_at = time.monotonic()
        self._regular_steps = [*self._regular_steps, run.step][-settings.keep :]
        return True

    def plan_last_save(self, run: Run) -> bool:
        """Return whether a run that cannot take its next step still has to save this one."""
        if run.step in self._ranks.on_first(lambda: saved_steps(RunFolder(run.dir))):
            return False
        self._regular_steps = [*self._regular_steps, run.step][-run.config.checkpoint.keep :]
        return True

    def keep(self, step: int) -> None:
        """Keep that step's checkpoint for good."""
        self._permanent_steps.add(step)

    def steps_to_keep(self) -> set[int]:
        steps = {*self._regular_steps, *self._permanent_steps}
        if self.best_step is not None:
            steps.add(self.best_step)
        return steps

    def on_start(self, run: Run) -> None:
        self._keep_outdated_best()

    def before_step(self, run: Run) -> None:
        self._keep_outdated_best()

    def _keep_outdated_best(self) -> None:
        """Keep the best checkpoint for good once later losses cannot be compared with its loss."""
        if self.best_step is not None and self._evaluation.best_step is None:
            self.keep(self.best_step)

    def state(self) -> dict[str, Any]:
        return {
            "due": self._is_overdue,
            "regular": self._regular_steps,
            "kept": sorted(self._permanent_steps),
            "best": self.best_step,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._is_overdue = state["due"]
        self._regular_steps = state["regular"]
        self._permanent_steps.update(state["kept"])
        self.best_step = state["best"]

    def summary(self, run: Run) -> dict[str, str]:
        folder = RunFolder(run.dir)
        *earlier_steps, last_step = saved_steps(folder)
        rows = {"checkpoint": str(checkpoint_path(folder, last_step))}
        best_step = self._evaluation.best_step
        if best_step in earlier_steps:
            rows["best checkpoint"] = str(checkpoint_path(folder, best_step))
        return rows

    def _has_waited(self, minutes: float | None) -> bool:
        """Return whether that long has passed since the last regular save, on any rank's clock."""
        if not minutes:
            return False
        return bool(self._ranks.max(time.monotonic() - self._saved_at > 60 * minutes))

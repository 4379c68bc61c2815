"""Decides when to save, and what to keep. It runs last, so as to save what the others did."""

import time
from collections.abc import Callable
from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.engines.distributed.ranks import Ranks
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run


class Saving(Callback):
    def __init__(
        self,
        save: Callable[[set[int | None]], None],
        probe: Callable[[], None],
        best_step: Callable[[], int | None],
        ranks: Ranks,
    ) -> None:
        """`save` takes the steps whose checkpoints are to stay."""
        self._save, self._probe, self._best_step, self._ranks = save, probe, best_step, ranks
        self._due, self._saved_at = False, time.monotonic()
        self._regular: list[int] = []  # the kept steps, but for one saved only as the best
        self._kept: list[int] = []  # for good
        self._best: int | None = None

    def keep(self, step: int) -> None:
        self._kept = sorted({*self._kept, step})

    def on_start(self, run: Run) -> None:
        wanted = run.step == 0 and run.config.recovery.max_rollbacks  # to have one to go back to
        if wanted and not self._ranks.on_first(lambda: saved_steps(RunFolder(run.dir))):
            self._regular = [0]
            self._save({0})

    def before_step(self, run: Run) -> None:
        """Keep the best checkpoint once later losses can no longer be compared with its own."""
        if self._best is not None and self._best_step() is None:
            self.keep(self._best)

    def on_step(self, run: Run, result: StepResult) -> None:
        settings = run.config.checkpoint
        self._due |= run.is_due(settings.every) or self._is_time(settings.every_minutes)
        # A save waits out skipped steps, so that it does not push out the last good one.
        regular = run.step == run.steps or run.stopping or (self._due and result.applied)
        if regular:
            self._due, self._saved_at = False, time.monotonic()
            self._regular = [*self._regular, run.step][-settings.keep :]
        self._best = self._best_step() if settings.keep_best else None
        if regular or self._best == run.step:
            self._save({*self._regular, *self._kept, self._best})
        if regular:  # after the checkpoint, which a probe that fails must not cost
            self._probe()

    def state(self) -> dict[str, Any]:
        return {"due": self._due, "regular": self._regular, "kept": self._kept, "best": self._best}

    def restore(self, state: dict[str, Any]) -> None:
        self._due, self._regular = state["due"], state["regular"]
        self._best = state.get("best")
        self._kept = sorted({*self._kept, *state.get("kept", [])})

    def summary(self, run: Run) -> dict[str, str]:
        folder, best = RunFolder(run.dir), self._best_step()
        steps = saved_steps(folder)
        rows = {"checkpoint": str(checkpoint_path(folder, steps[-1]))}
        if best in steps[:-1]:
            rows["best checkpoint"] = str(checkpoint_path(folder, best))
        return rows

    def _is_time(self, minutes: float | None) -> bool:
        return bool(minutes and self._ranks.max(time.monotonic() - self._saved_at > 60 * minutes))

"""Reports skipped steps, and stops a run that does nothing else."""

from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.errors import TrainingError
from moe_train.training.callbacks import Callback, StepEvent


class SkipGuard(Callback):
    name = "skips"
    _in_a_row = 0

    def after_step(self, event: StepEvent) -> None:
        self._in_a_row = 0 if event.result.applied else self._in_a_row + 1
        if event.result.applied:
            return
        session = self.session
        session.console.line(
            "skip", f"{event.step}  WARNING: the loss or a gradient is not finite; no update made"
        )
        if self._in_a_row >= session.config.train.max_skipped_steps:
            good = [s for s in saved_steps(session.folder) if s <= event.step - self._in_a_row]
            checkpoint = checkpoint_path(session.folder, good[-1]) if good else "none"
            raise TrainingError(
                f"{self._in_a_row} steps in a row were not finite; lower optim.lr, or try "
                f"train.precision=fp32. The last good checkpoint: {checkpoint}"
            )

    def state(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def restore(self, state: dict[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]

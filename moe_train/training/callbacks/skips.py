"""Reports skipped steps, and stops a run that does nothing else."""

from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run


class SkipGuard(Callback):
    _in_a_row = 0

    def on_step(self, run: Run, result: StepResult) -> None:
        self._in_a_row = 0 if result.applied else self._in_a_row + 1
        if result.applied:
            return
        run.print("skip", "WARNING: the loss or a gradient is not finite; no update made")
        if self._in_a_row >= run.config.train.max_skipped_steps:
            good = [s for s in saved_steps(RunFolder(run.dir)) if s <= run.step - self._in_a_row]
            checkpoint = checkpoint_path(RunFolder(run.dir), good[-1]) if good else "none"
            raise TrainingError(
                f"{self._in_a_row} steps in a row were not finite; lower optim.lr, or try "
                f"train.precision=fp32. The last good checkpoint: {checkpoint}"
            )

    def state(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def restore(self, state: dict[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]

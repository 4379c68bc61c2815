"""Reports skipped steps, and stops a run that does nothing else."""

from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.errors import TrainingError
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run


class SkipGuard(Callback):
    def __init__(self) -> None:
        self._in_a_row = 0

    def on_step(self, run: Run, result: StepResult) -> None:
        if result.applied:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        run.print("skip", "WARNING: the loss or a gradient is not finite; no update made")
        if self._in_a_row < run.config.train.max_skipped_steps:
            return
        folder = RunFolder(run.dir)
        last_applied = run.step - self._in_a_row
        good_steps = [step for step in saved_steps(folder) if step <= last_applied]
        checkpoint = checkpoint_path(folder, good_steps[-1]) if good_steps else "none"
        raise TrainingError(
            f"{self._in_a_row} steps in a row were not finite; lower optim.lr, or try "
            f"train.precision=fp32. The last good checkpoint: {checkpoint}"
        )

    def state(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def restore(self, state: dict[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]

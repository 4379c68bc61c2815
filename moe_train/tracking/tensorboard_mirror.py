"""Keeps a run's TensorBoard events in step with its metrics.jsonl."""

import textwrap
from contextlib import suppress

from accelerate.tracking import TensorBoardTracker
from pydantic import BaseModel, ValidationError

from moe_train.config.tree import to_yaml
from moe_train.files import write_atomically
from moe_train.tracking.accelerate_mirror import AccelerateMirror

_PROGRESS_FILE = "progress.json"


class _Progress(BaseModel):
    """How far the event files go. Reading them to find out would take as long as writing them."""

    run_id: str
    rollbacks: int
    step: int  # the last one, of which they may have only a part


class TensorBoardMirror(AccelerateMirror):
    def _open(self) -> tuple[TensorBoardTracker, int]:
        events = self._folder.tensorboard
        self._saved: _Progress | None = None
        with suppress(FileNotFoundError, ValidationError):  # all steps are then written again
            self._saved = _Progress.model_validate_json((events / _PROGRESS_FILE).read_bytes())
        first_step = 0
        if self._saved and self._saved.run_id == self._run_id:
            returns = [rollback.to_step for rollback in self._rollbacks[self._saved.rollbacks :]]
            first_step = min([self._saved.step, *returns])
        # TensorBoard hides what earlier files have from `purge_step` on.
        tracker = TensorBoardTracker(events.name, str(events.parent), purge_step=first_step)
        tracker.start()
        # As text, since `store_init_configuration` adds an empty run to the dashboard each time.
        tracker.log({"config": textwrap.indent(to_yaml(self._settings), "    ")}, step=first_step)
        return tracker, first_step

    def send(self) -> None:
        super().send()
        progress = _Progress(run_id=self._run_id, rollbacks=len(self._rollbacks), step=self._step)
        if progress != self._saved:
            write_atomically(self._folder.tensorboard / _PROGRESS_FILE, progress.model_dump_json())
            self._saved = progress

"""Writes a torch profiler trace of a range of steps."""

import logging
import tempfile
from pathlib import Path

from torch import profiler

from moe_train.errors import TrainingError
from moe_train.files import writing
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run

logger = logging.getLogger(__name__)


class Profiling(Callback):
    _profile: profiler.profile | None = None

    def before_step(self, run: Run) -> None:
        steps = run.config.log.profile_steps
        if steps and self._profile is None and steps[0] <= run.step <= steps[1]:
            self._profile = profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def on_step(self, run: Run, result: StepResult) -> None:
        steps = run.config.log.profile_steps
        if self._profile is None or steps is None:
            return
        if run.step in (steps[1], run.steps) or run.stopping:
            path = run.dir / f"trace-rank{run.rank}.json"
            self._profile.stop()
            try:
                _export(self._profile, path)
                run.print("profile", f"wrote {path}")
            except TrainingError as error:
                logger.warning("%s; training goes on without the trace", error)
            self._profile = None


def _export(profile: profiler.profile, path: Path) -> None:
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".trace-") as scratch:
        profile.export_chrome_trace(str(draft := Path(scratch, path.name)))
        # On a full disk torch leaves a part, under either of two names, and raises nothing.
        for written in Path(scratch).iterdir():
            with written.open("a") as file:
                file.write("\n")
        draft.replace(path)

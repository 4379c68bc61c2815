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
    def __init__(self) -> None:
        self._profile: profiler.profile | None = None

    def before_step(self, run: Run) -> None:
        if self._profile is not None or run.config.log.profile_steps is None:
            return
        first_step, last_step = run.config.log.profile_steps
        if first_step <= run.step <= last_step:
            self._profile = profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def on_step(self, run: Run, result: StepResult) -> None:
        steps = run.config.log.profile_steps
        if steps and run.step == steps[1]:
            self._write_trace(run)

    def on_end(self, run: Run) -> None:
        self._write_trace(run)

    def _write_trace(self, run: Run) -> None:
        """End the profile, if one is being taken, and write it to the run's folder."""
        profile = self._profile
        if profile is None:
            return
        self._profile = None
        profile.stop()
        path = run.dir / f"trace-rank{run.rank}.json"
        try:
            _export(profile, path)
        except TrainingError as error:
            logger.warning("%s; training goes on without the trace", error)
        else:
            run.print("profile", f"wrote {path}")


def _export(profile: profiler.profile, path: Path) -> None:
    with writing(path), tempfile.TemporaryDirectory(dir=path.parent, prefix=".trace-") as scratch:
        draft = Path(scratch, path.name)
        profile.export_chrome_trace(str(draft))
        # On a full disk torch leaves a part, under either of two names, and raises nothing.
        for written in Path(scratch).iterdir():
            with written.open("a") as file:
                file.write("\n")
        draft.replace(path)

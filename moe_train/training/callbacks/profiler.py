"""Writes a torch profiler trace of a range of steps."""

from torch import profiler

from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run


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
            self._profile.export_chrome_trace(str(path))
            self._profile = None
            run.print("profile", f"wrote {path}")

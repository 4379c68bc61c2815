"""Writes a torch profiler trace of a range of steps."""

from torch import profiler

from moe_train.training.callbacks import Callback, StepEvent


class Profiling(Callback):
    name = "profiling"
    _profile: profiler.profile | None = None

    def before_step(self, step: int) -> None:
        steps = self.session.config.log.profile_steps
        if steps and self._profile is None and steps[0] <= step <= steps[1]:
            self._profile = profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def after_step(self, event: StepEvent) -> None:
        session, steps = self.session, self.session.config.log.profile_steps
        if self._profile is None or steps is None:
            return
        if event.step in (steps[1], session.steps) or session.stop_reason:
            path = session.folder.path / f"trace-rank{session.engine.ranks.rank}.json"
            self._profile.stop()
            self._profile.export_chrome_trace(str(path))
            self._profile = None
            session.console.line("profile", f"{event.step}  wrote {path}")

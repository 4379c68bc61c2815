"""Prints the `[diag]` lines of the first steps."""

from functools import partial

from moe_train.data.packing import pack
from moe_train.diagnostics.inspection import diagnostic_lines, inspect
from moe_train.training.callbacks import Callback, StepEvent


class Diagnosis(Callback):
    name = "diagnosis"

    def after_step(self, event: StepEvent) -> None:
        session = self.session
        if event.step > session.config.log.diag_steps:
            return
        # The step's first row, which is the same on every layout.
        row = session.sampler.row((event.step - 1) * session.batching.rows)
        batch = session.objective.prepare(pack([row], session.config.data.seq_len))
        inspection = session.observe(event.step, partial(inspect, session.engine.model), batch)
        for line in diagnostic_lines(event.result, inspection):
            session.console.line("diag", f"{event.step}  {line}")

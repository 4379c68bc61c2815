"""Prints the `[diag]` lines of the first steps."""

from collections.abc import Callable
from functools import partial

from moe_train.data.packing import documents_in, pack
from moe_train.diagnostics.inspection import Inspection, diagnostic_lines, inspect, opening_of
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.session import Session


class Diagnosis(Callback):
    def __init__(self, inspect: Callable[[], Inspection]) -> None:
        self._inspect = inspect

    def on_step(self, run: Run, result: StepResult) -> None:
        if run.step <= run.config.log.diag_steps:
            for line in diagnostic_lines(result, self._inspect(), run.config.is_fine_tune):
                run.print("diag", line)


def inspect_step(session: Session) -> Inspection:
    """Inspect the start of the step's first sequence, the same however the step is split."""
    row = session.sampler.row(session.sampler.draws(session.step).start)
    batch = session.objective.prepare(pack([row], session.config.data.seq_len))
    if isolation_of(session.engine.model) is Isolation.SEQUENCES:
        batch = next(documents_in(batch))
    connections = session.config.model.connections
    prefix = connections.prefix if connections.kind == "heads" else 0  # which the gates come from
    return session.observe(partial(inspect, session.engine.model), opening_of(batch, prefix))

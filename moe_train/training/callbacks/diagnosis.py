"""Prints the `[diag]` lines of the first steps."""

from functools import partial

from moe_train.data.packing import documents_in, pack
from moe_train.diagnostics.inspection import Inspection, diagnostic_lines, inspect, opening_of
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.objectives.objective import Objective
from moe_train.records import StepResult
from moe_train.training.batch_source import BatchSource
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.eval_passes import EvalPasses


class Diagnosis(Callback):
    def __init__(self, passes: EvalPasses, objective: Objective, batches: BatchSource) -> None:
        self._passes = passes
        self._objective = objective
        self._batches = batches

    def on_step(self, run: Run, result: StepResult) -> None:
        if run.step <= run.config.log.diag_steps:
            inspection = self._inspect(run.step)
            for line in diagnostic_lines(result, inspection, run.config.is_fine_tune):
                run.print("diag", line)

    def _inspect(self, step: int) -> Inspection:
        """Inspect the start of the step's first sequence, the same however the step is split."""
        config = self._objective.config
        model = self._passes.engine.model
        first_sequence = self._batches.sequences(step)[:1]
        batch = self._objective.prepare(pack(first_sequence, config.data.seq_len))
        if isolation_of(model) is Isolation.SEQUENCES:
            batch = next(documents_in(batch))
        opening = opening_of(batch, config.model.connections.unscored)
        return self._passes.observe(partial(inspect, model), opening)

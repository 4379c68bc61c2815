"""Catches the two mistakes with which a user's objective would train on, and wrongly."""

from functools import partial

import torch
from torch import Tensor, nn

from moe_train.data.packing import pack
from moe_train.errors import UserError
from moe_train.objectives.objective import Objective, outcome_of
from moe_train.records import Batch, StepResult
from moe_train.training.batch_source import BatchSource
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.eval_passes import EvalPasses


class ObjectiveCheck(Callback):
    def __init__(self, passes: EvalPasses, objective: Objective, batches: BatchSource) -> None:
        self._passes = passes
        self._objective = objective
        self._batches = batches

    def on_start(self, run: Run) -> None:
        """Refuse a loss that is a mean, which does not grow when its batch is doubled."""
        if run.config.objective.is_built_in:
            return
        sequences = self._batches.sequences(max(1, run.step))[:2]
        batch = pack(sequences, self._objective.config.data.seq_len)
        once = self._loss(batch)
        twice = self._loss(batch.map(lambda tensor: torch.cat([tensor, tensor])))
        if (twice - once).abs() < once.abs() / 10:
            raise UserError(
                f"the loss of {run.config.objective.name} is {once:.4g} for a batch, and "
                f"{twice:.4g} for it twice over; return the sum of the terms, not their mean"
            )

    def on_step(self, run: Run, result: StepResult) -> None:
        """Refuse weights in the objective that get gradients, since nothing would update them."""
        if run.config.objective.is_built_in:
            return
        for name, attribute in vars(self._objective).items():
            if _has_gradients(attribute):
                raise UserError(
                    f"the objective's {name} gets gradients, but only the model is trained and "
                    "saved; if it is to stay as it is, call requires_grad_(False) on it"
                )

    def _loss(self, batch: Batch) -> Tensor:
        forward = partial(outcome_of, self._objective, self._passes.engine.model)
        return self._passes.observe(forward, self._objective.prepare(batch)).loss.sum()


def _has_gradients(attribute: object) -> bool:
    if isinstance(attribute, nn.Module):
        return any(parameter.grad is not None for parameter in attribute.parameters())
    return isinstance(attribute, nn.Parameter) and attribute.grad is not None

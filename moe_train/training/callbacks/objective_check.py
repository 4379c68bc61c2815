"""Catches the two mistakes with which a user's objective would train on, and wrongly."""

from collections.abc import Callable

import torch
from torch import nn

from moe_train.errors import UserError
from moe_train.objectives.objective import Objective, Outcome
from moe_train.records import Batch, StepResult
from moe_train.training.callbacks.callback import Callback, Run


class ObjectiveCheck(Callback):
    def __init__(
        self, objective: Objective, sample: Batch, outcome: Callable[[Batch], Outcome]
    ) -> None:
        self._objective, self._sample, self._outcome = objective, sample, outcome

    def on_start(self, run: Run) -> None:
        batches = self._sample, self._sample.map(lambda tensor: torch.cat([tensor, tensor]))
        once, twice = (self._outcome(self._objective.prepare(b)).loss.sum() for b in batches)
        if (twice - once).abs() < once.abs() / 10:
            raise UserError(
                f"the loss of {run.config.objective.name} is {once:.4g} for a batch, and "
                f"{twice:.4g} for it twice over; return the sum of the terms, not their mean"
            )

    def on_step(self, run: Run, result: StepResult) -> None:
        for name, held in vars(self._objective).items():
            weights = held.parameters() if isinstance(held, nn.Module) else [held]
            if any(isinstance(w, nn.Parameter) and w.grad is not None for w in weights):
                raise UserError(
                    f"the objective's {name} gets gradients, but only the model is trained and "
                    "saved; if it is to stay as it is, call requires_grad_(False) on it"
                )

"""An objective turns a batch into the model's inputs, and its outputs into a loss sum."""

from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.objectives.causal import Causal
from moe_train.records import Batch


class Objective(Protocol):
    def count(self, batch: Batch) -> Tensor:
        """How many terms `loss_sum` will add. Known before any forward pass."""

    def loss_sum(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """Run the model. Called inside the engine's forward."""


OBJECTIVES: dict[str, Objective] = {"causal": Causal()}

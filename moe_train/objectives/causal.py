"""Next-token prediction."""

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.readout import target_loss
from moe_train.records import IGNORE, Batch


class Causal:
    def count(self, batch: Batch) -> Tensor:
        return (batch.targets != IGNORE).sum()

    def loss_sum(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        return target_loss(model, batch)

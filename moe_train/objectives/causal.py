"""Next-token prediction."""

from torch import Tensor

from moe_train.models.routed_lm import RoutedForCausalLM
from moe_train.records import IGNORE, Batch
from moe_train_kernels import linear_cross_entropy


class Causal:
    def count(self, batch: Batch) -> Tensor:
        return (batch.targets != IGNORE).sum()

    def loss_sum(self, model: RoutedForCausalLM, batch: Batch) -> Tensor:
        hidden = model.hidden_states(batch)
        return linear_cross_entropy(
            hidden.flatten(0, 1), model.lm_head.weight, batch.targets.flatten(), ignore_index=IGNORE
        )

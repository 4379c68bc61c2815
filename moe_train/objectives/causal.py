"""Next-token prediction."""

from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.readout import target_loss
from moe_train.objectives.objective import Objective, Outcome
from moe_train.records import Batch


class Causal(Objective):
    scores_all_text = is_tokenwise = True

    def loss(self, model: PreTrainedModel, batch: Batch) -> Tensor | Outcome:
        return target_loss(model, batch)

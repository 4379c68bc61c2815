"""Next-token prediction."""

from transformers import PreTrainedModel

from moe_train.models.readout import target_loss
from moe_train.objectives.objective import Objective, Outcome
from moe_train.records import Batch


class Causal(Objective):
    @property
    def scores_all_text(self) -> bool:
        return True

    def run(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        return Outcome(target_loss(model, batch))

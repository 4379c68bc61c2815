"""Where the weights of a model that only runs forward are kept."""

import logging
from typing import NamedTuple, get_args

import torch
from transformers import PreTrainedModel

from moe_train.config.fields import Offload, OffloadChoice
from moe_train.engines.distributed.ranks import Ranks
from moe_train.memory.fitting import inference_offload
from moe_train.models.builder import allocate
from moe_train.offload.lender import Lender, Source

logger = logging.getLogger(__name__)


class Placement(NamedTuple):
    """Says where a model computes, and where its weights are meanwhile.

    Attributes:
        offload: as `model.offload`.
        is_brief: the model is soon dropped. On a CPU its weights are then views of their files even
            without offload. One that stays gets a copy, which survives whatever happens to them.
        ranks: all of which place this model together, so that a machine holds one host copy.
    """

    device: str | torch.device = "cpu"
    offload: OffloadChoice = "none"
    is_brief: bool = False
    ranks: Ranks | None = None

    def place(self, model: PreTrainedModel, source: Source) -> None:
        """Give an empty model memory. Only the weights of its `lender_of` have values then."""
        ranks = self.ranks or Ranks(torch.device(self.device))
        offload = self._settled_offload(model, ranks)
        if offload == "none" and not self.is_brief:
            allocate(model, ranks.device, zeroed=False)
            return
        lender = Lender(model, source, offload, ranks.device)
        if offload != "none":
            logger.info("offload is %s", lender.describe())
        lender.withhold()
        allocate(model, ranks.device, zeroed=False)
        lender.lend(ranks)

    def _settled_offload(self, model: PreTrainedModel, ranks: Ranks) -> Offload:
        if self.offload != "auto":
            return self.offload
        choices = ranks.on_each(lambda: inference_offload(model, ranks.device, self.is_brief))
        return max(choices, key=get_args(Offload).index)

"""What the objectives share that compare the trained model with a frozen one."""

from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.data.packing import documents_in
from moe_train.models.components import working_dtype
from moe_train.models.isolation import Isolation, isolation_of
from moe_train.models.readout import Logits
from moe_train.objectives.objective import Objective
from moe_train.records import IGNORE, Batch


class Comparing(Objective):
    """A run's setup gives it the two models."""

    trained: PreTrainedModel | None = None
    frozen: PreTrainedModel | None = None
    identity: str | None = None  # of the frozen weights, which a resume checks
    shared_tokens: int | None = None  # the ids that both know, if the frozen model knows more

    def is_frozen_without_adapters(self, model: PreTrainedModel) -> bool:
        """Whether the trained model, with its adapters off, is the frozen one."""
        return False

    @torch.no_grad()
    def frozen_logits(self, model: PreTrainedModel, batch: Batch, tokens: Tensor | slice) -> Logits:
        """In the precision of the trained model, which an engine may have made a 16-bit one."""
        assert self.frozen is not None
        dtype, device = working_dtype(model), batch.valid.device.type
        with torch.autocast(device, dtype) if dtype.itemsize == 2 else nullcontext():
            if isolation_of(self.frozen) is Isolation.POSITIONS or not batch.valid.any():
                return Logits.of(self.frozen, batch, tokens)
            documents = documents_in(batch)  # which may end in padding
            parts = [Logits.of(self.frozen, own, own.valid.flatten()) for own in documents]
        rows = torch.cat([part.rows for part in parts])
        places = batch.valid.flatten().cumsum(0)[tokens] - 1
        return parts[0]._replace(rows=rows[places])


def scored_tokens(batch: Batch) -> Tensor | slice:
    """An index into the flattened batch. A GPU takes all, since finding them would wait for it."""
    targets = batch.targets.flatten()
    return (targets != IGNORE).nonzero()[:, 0] if targets.is_cpu else slice(None)

"""What the objectives share that compare the trained model with a frozen one."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_train.config.schema import Config
from moe_train.data.packing import documents_in
from moe_train.models.architectures import architecture_of
from moe_train.models.components import working_dtype
from moe_train.models.finetune.lora import adapters_rewound
from moe_train.models.isolation import takes_packed_batches
from moe_train.models.moe.routed_layer import without_replay
from moe_train.models.readout import Logits
from moe_train.models.shared_prefixes import enable_sharing
from moe_train.objectives.logprobs import Logprobs
from moe_train.objectives.objective import Objective
from moe_train.records import IGNORE, Batch


class Pin(NamedTuple):
    """Says what a run compares its model with. Every checkpoint stores it.

    Without an identity, that is the trained model itself, with its adapters as they began.
    """

    identity: str | None = None  # of the frozen model's weights
    settings: dict[str, str] | None = None  # a digest of each of its settings
    revision: str | None = None  # its commit on the hub


class Comparing(Objective):
    """An objective that needs two models. `attach_reference` gives it them."""

    trained: PreTrainedModel | None = None
    frozen: PreTrainedModel | None = None  # unless the trained one serves, with rewound adapters
    pin: Callable[[], Pin] = Pin  # which may have to wait for checksums
    shared_tokens: int | None = None  # the ids that both know, if the frozen model knows more

    @classmethod
    def rewinds_adapters(cls, config: Config, backbone: PreTrainedConfig) -> bool:
        """Return whether the trained model, with its adapters as they began, is the frozen one."""
        return False

    @property
    def needs_reference(self) -> bool:
        return True

    @torch.no_grad()
    def frozen_logits(self, model: PreTrainedModel, batch: Batch, tokens: Tensor | slice) -> Logits:
        """Return the frozen model's logits, computed in the trained model's dtype."""
        assert self.frozen is not None
        if batch.sharing:
            enable_sharing(self.frozen)
        dtype = working_dtype(model)
        device = batch.valid.device.type
        with torch.autocast(device, dtype) if dtype.itemsize == 2 else nullcontext():
            if takes_packed_batches(self.frozen) or not batch.valid.any():
                return Logits.of(self.frozen, batch, tokens)
            documents = documents_in(batch)  # which may end in padding
            parts = [Logits.of(self.frozen, each, each.valid.flatten()) for each in documents]
        rows = torch.cat([part.rows for part in parts])
        places = batch.valid.flatten().cumsum(0)[tokens] - 1
        return parts[0]._replace(rows=rows[places])


class Anchored(Comparing):
    """An objective that compares the model with itself, as it was when the run began."""

    @classmethod
    def rewinds_adapters(cls, config: Config, backbone: PreTrainedConfig) -> bool:
        changes_base = config.train.unfreeze or config.balance.bias_rate or config.model.dropout
        has_state = architecture_of(backbone).is_ours  # in its routers
        return bool(config.train.lora.rank) and not (changes_base or has_state)

    @torch.no_grad()
    def starting_logprobs(
        self, model: PreTrainedModel, batch: Batch, tokens: Tensor | slice, temperature: float = 1.0
    ) -> Tensor:
        """Return the log-probabilities that the starting model gives those tokens' targets."""
        if self.frozen is not None:
            logits = self.frozen_logits(model, batch, tokens)
        else:
            with adapters_rewound(model), without_replay(model):
                logits = Logits.of(model, batch, tokens)
            torch.clear_autocast_cache()  # its copies of the adapters have no gradient
        return Logprobs(logits, batch.targets.flatten()[tokens], temperature).values


def scored_tokens(batch: Batch) -> Tensor | slice:
    """Return an index into the flattened batch. On a GPU it takes all, so as not to wait."""
    targets = batch.targets.flatten()
    return (targets != IGNORE).nonzero()[:, 0] if targets.is_cpu else slice(None)

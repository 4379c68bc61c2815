"""A quantised run goes on with its parent's adapters.

Merged into the base, they would be smaller than its quantisation error, and be rounded away.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.schema import Config
from moe_train.errors import UserError, first_that_holds
from moe_train.models.builder import allocate, own_tensors
from moe_train.models.finetune.lora import add_adapters
from moe_train.models.finetune.narrow_weights import narrow_frozen
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.norms import fuse_norms
from moe_train.models.initial_weights import fill_from, plain_name, whole_shards, with_new_rows
from moe_train.models.isolation import probe_isolation


def continues_adapters(config: Config, parent: Checkpoint) -> bool:
    """Return whether a new run does so. Refuse one that must, but has adapters of another form."""
    lora, parents = config.train.lora, parent.config().train.lora
    if not (config.model.quantize and parents.rank):
        return False
    differences = {
        "rank": lora.rank != parents.rank,
        "alpha": lora.alpha != parents.alpha,
        "targets": set(lora.targets or ()) != set(parents.targets or ()),
    }
    if key := first_that_holds(differences):
        raise UserError(
            f"with model.quantize, a run goes on with the adapters of {parent.folder}, since "
            f"quantising would round them away if they were merged. Set train.lora.{key} to their "
            f"{getattr(parents, key) or 'null'}, or model.quantize=null to merge them"
        )
    return True


def unmerged_reader(parent: Checkpoint, trusted: bool) -> Callable[[str], Tensor]:
    """Return a reader of its factors, and of its weights without them. Token rows are merged."""
    adapters, read = parent.adapters(trusted), parent.reader(trusted)
    return lambda name: parent.unmerged(name) if name in adapters else read(name)


def frozen_start(
    model: PreTrainedModel, parent: Checkpoint, config: Config, device: torch.device
) -> PreTrainedModel:
    """Make an empty model into a frozen copy of the run's as that began, and as small."""
    adopt_layers(model)
    model.requires_grad_(False)
    add_adapters(model, parent.config().train.lora, parent.manifest.tensors)
    fuse_norms(model)
    narrow_frozen(model, torch.float32, config.model.quantize)  # while the factors are not frozen
    allocate(model.requires_grad_(False).eval(), device)
    read = unmerged_reader(parent, config.model.trust_remote_code)
    for shard in whole_shards(own_tensors(model).items()):
        stored = read(plain_name(shard.name))
        fill_from(shard, with_new_rows(stored, shard.shape[0]) if shard.shape else stored)
    with torch.no_grad():
        probe_isolation(model, lambda compute, batch: compute(batch.to(device)), exact=True)
    return model

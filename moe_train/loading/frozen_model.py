"""A saved model that only runs forward: on the fused ops, with its weights as they are stored."""

import gc
import logging
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.engines.distributed.capacity import room_for_a_copy
from moe_train.loading.saved_model import SavedModel
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import allocate, own_tensors
from moe_train.models.components import blocks_of
from moe_train.models.finetune.narrow_weights import narrow_frozen
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.norms import fuse_norms
from moe_train.models.initial_weights import fill_from, whole_shards
from moe_train.models.isolation import probe_isolation
from moe_train.records import DTYPES

logger = logging.getLogger(__name__)

_SHARE_OF_MEMORY = 0.6  # that the weights may take. The rest is for activations


def frozen_model(
    saved: SavedModel, device: torch.device, may_stream: bool = False
) -> PreTrainedModel:
    """If it `may_stream` and is too large, each block is read as it is called, and then freed."""
    model = saved.skeleton()
    adopt_layers(model)
    fuse_norms(model)
    model.requires_grad_(False)
    narrow_frozen(model, DTYPES[saved.dtype()], None)
    tensors = own_tensors(model)
    streamed: dict[Tensor, torch.Size] = {}
    # Our own layer loops call a block's parts, and not the block.
    if may_stream and not architecture_of(model.config).is_ours and not _fits(tensors, device):
        logger.info("%s is too large for memory, so it goes through a block at a time", saved.name)
        for block in blocks_of(model):
            own: dict[Tensor, torch.Size] = {weight: weight.shape for weight in block.parameters()}
            named = {name: tensor for name, tensor in tensors.items() if tensor in own}
            block.register_forward_pre_hook(partial(_load, saved, named, own))
            block.register_forward_hook(lambda block, *_: _release(*block.parameters()))
            streamed |= own
    allocate(model, device, shard=lambda weight: _release(weight) if weight in streamed else None)
    _fill(saved, {name: own for name, own in own_tensors(model).items() if own not in streamed})
    architecture_of(model.config).equip(model, saved.tokenizer)
    with torch.no_grad():
        probe_isolation(model.eval(), lambda compute, batch: compute(batch.to(device)), exact=True)
    return model


def collect_dropped() -> None:
    """Give back the memory of models that nothing refers to. Their hooks make cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def _fits(tensors: Mapping[str, Tensor], device: torch.device) -> bool:
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else room_for_a_copy()
    return sum(tensor.nbytes for tensor in tensors.values()) <= _SHARE_OF_MEMORY * room


def _fill(saved: SavedModel, tensors: Mapping[str, Tensor]) -> None:
    for shard in whole_shards(tensors.items()):
        fill_from(shard, saved.read(shard.name))


def _load(
    saved: SavedModel,
    weights: Mapping[str, Tensor],
    shapes: Mapping[Tensor, torch.Size],
    *_: object,
) -> None:
    for weight in weights.values():
        weight.data = weight.new_empty(shapes[weight])
    _fill(saved, weights)


def _release(*weights: Tensor) -> None:
    for weight in weights:
        weight.data = weight.new_empty(0)

"""Runs transformers' own modules in fp32 with one block's weights in memory at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.engines.distributed.capacity import usable_memory
from moe_train.loading.tensor_rows import copy_rows
from moe_train.models.builder import own_tensors
from moe_train.models.components import blocks_of
from moe_train.models.counts import size_of
from moe_train.records import LazyTensor

# Takes a tensor's name in the model, and returns its values.
Values = Callable[[str], Tensor | LazyTensor]

_SHARE_FOR_A_BLOCK = 0.4  # of the memory. peft holds a second copy of an adapted stack
_LARGE_MATRIX = 2**26  # weights


def blocks_that_fit(model: PreTrainedModel) -> int:
    """Return how many of a model's blocks come before the first that is too large to stream."""
    room = _SHARE_FOR_A_BLOCK * usable_memory()
    blocks = blocks_of(model)
    too_large = (number for number, block in enumerate(blocks) if 4 * size_of(block) > room)
    return next(too_large, len(blocks))


def blocks_of_every_kind(model: PreTrainedModel) -> int:
    """Return how many of a model's first blocks it takes to have one of each kind."""
    firsts: dict[frozenset[tuple[str, torch.Size]], int] = {}
    for number, block in enumerate(blocks_of(model)):
        kind = frozenset((name, weight.shape) for name, weight in block.named_parameters())
        firsts.setdefault(kind, number)
    return max(firsts.values(), default=-1) + 1


def stream_weights(model: PreTrainedModel, values: Values, block_count: int) -> None:
    """Have an empty model read a block's weights as it calls the block, and then free them.

    A large embedding or output matrix is read in the same way. The model loses all of its blocks
    but the first `block_count`.
    """
    names = {tensor: name for name, tensor in own_tensors(model).items()}
    blocks = blocks_of(model)
    del blocks[block_count:]
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    large_ends = [end for end in ends if end is not None and size_of(end) > _LARGE_MATRIX]

    streamed: set[Tensor] = set()
    for module in (*blocks, *large_ends):
        weights = [(weight, names[weight], weight.shape) for weight in module.parameters()]
        module.register_forward_pre_hook(partial(_load, values, weights))
        module.register_forward_hook(_release)
        streamed.update(module.parameters())
    for weight in model.parameters():
        memory = torch.empty(0 if weight in streamed else weight.shape, dtype=weight.dtype)
        torch.utils.swap_tensors(weight, nn.Parameter(memory, weight.requires_grad))
    for tensor in own_tensors(model).values():
        if tensor not in streamed:
            copy_rows(values(names[tensor]), into=tensor.detach())


def _load(values: Values, weights: list[tuple[Tensor, str, torch.Size]], *_: object) -> None:
    for weight, name, shape in weights:
        weight.data = weight.new_empty(shape)
        copy_rows(values(name), into=weight.detach())


def _release(module: nn.Module, *_: object) -> None:
    for weight in module.parameters():
        weight.data = weight.new_empty(0)

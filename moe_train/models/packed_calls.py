"""Keeps packed documents apart where the user's code, and not ours, calls a transformers model."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.data.packing import as_batch
from moe_train.errors import UserError
from moe_train.models.attention import BOUNDED, boundary_inputs, needs_one_sequence
from moe_train.models.isolation import (
    Isolation,
    isolation_of,
    mixes_only_by_attention,
    text_model_in,
)
from moe_train.models.readout import body_of
from moe_train.records import Batch

Call = tuple[tuple[Any, ...], dict[str, Any]]


def packs_documents(batch: Batch) -> bool:
    """Whether any of its sequences holds several documents."""
    starts = (batch.position_ids == 0) & batch.valid
    return bool((starts.sum(1) > 1).any())


def keeping_documents_apart(module: nn.Module) -> AbstractContextManager[Any]:
    """Meanwhile, each call of the module's transformers model is isolated, or else refused."""
    if (model := text_model_in(module)) is None:
        return nullcontext()
    hook = partial(_isolated_call, model)
    return body_of(model).register_forward_pre_hook(hook, with_kwargs=True)


def _isolated_call(
    model: PreTrainedModel, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    """transformers ignores positions that restart if it also gets a padding mask or a cache."""
    name = type(model).__name__
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    way = isolation_of(model)
    is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
    if mask is not None and not is_padding_mask:
        if not mixes_only_by_attention(model):
            raise _cannot_pack(name)
        return args, kwargs  # the caller's mask says which tokens see which
    if positions is None and way is Isolation.SEQUENCES:
        raise _cannot_pack(name)
    if positions is None or positions.ndim != 2:
        raise UserError(
            f"the batch packs documents, but {name} is called without its position_ids, so they "
            "would see each other; pass them on"
        )
    given = {"input_ids": torch.zeros_like(positions), "position_ids": positions}
    batch = as_batch(given if mask is None else given | {"attention_mask": mask})
    if not packs_documents(batch):  # the caller has unpacked them
        return args, kwargs
    if way is Isolation.SEQUENCES:
        raise _cannot_pack(name)
    boundaries = boundary_inputs(model, batch)
    finds_all = model not in BOUNDED and "cu_seq_lens_q" in boundaries
    if len(positions) > 1 and needs_one_sequence(model) and not finds_all:
        raise UserError(
            f"the kernels of {name} find packed documents only in a batch of one sequence; join "
            "each micro-batch's sequences into one"
        )
    apart = {"position_ids": batch.position_ids, "attention_mask": None, "use_cache": False}
    return args, kwargs | apart | boundaries


def _cannot_pack(name: str) -> UserError:
    return UserError(
        f"{name} would let packed documents see each other, and a batch for loss= cannot be "
        "regrouped; give each document a sequence of its own"
    )

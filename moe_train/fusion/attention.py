"""Our CPU attention in place of SDPA, for each call whose mask it can follow exactly."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from moe_train.models.attention import NATIVE, misfit, takes_native, visible_keys
from moe_train.models.shared_attention import window_of
from moe_train_kernels import native
from moe_train_kernels.documents import positions_in_documents

_NAME = "native_by_mask"


def fuse_attention(model: PreTrainedModel) -> str | None:
    """Return why the model keeps its own attention, if ours would be faster but cannot serve."""
    if torch.accelerator.is_available():  # where SDPA and FlashAttention are what we would call
        return None
    if reason := misfit(model):
        return f"ours cannot serve {reason}"
    model.config._attn_implementation = _NAME
    return None


def _attend(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """[R, heads, L, size] -> [R, L, heads, size]. `NATIVE` is SDPA if it gets no bounds."""
    if "bounds" not in options and _suits_native(module, queries, keys, options):
        if attention_mask is None:  # then SDPA has no window either
            options["sliding_window"] = None
        options["bounds"] = _bounds_in(attention_mask, queries[:, 0], window_of(module, options))
    return AttentionInterface()[NATIVE](module, queries, keys, values, attention_mask, **options)


def _suits_native(module: Any, queries: Tensor, keys: Tensor, options: dict[str, Any]) -> bool:
    if not native.serves(queries, keys, dtypes=native.PRODUCT_DTYPES):
        return False
    is_whole = queries.shape[2] == keys.shape[2] > 1  # and does not continue a cache
    is_causal = options.get("is_causal") is not False
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    return is_whole and is_causal and is_plain and takes_native(module.config, len(queries))


def _bounds_in(mask: Tensor | None, tokens: Tensor, window: int | None) -> Tensor | None:
    """Return the documents' bounds, or None if the mask hides more or less than they would.

    Args:
        mask: [R, 1, L, L], true where a query sees a key. None is causal.
        tokens: any tensor [R, L, ...].
    """
    rows, length = tokens.shape[:2]
    if mask is None:
        return torch.arange(rows + 1, dtype=torch.int32) * length
    if mask.dtype != torch.bool or mask.shape != (rows, 1, length, length):
        return None
    sees_previous = mask[:, 0].diagonal(-1, 1, 2)
    starts = torch.cat([sees_previous.new_ones(rows, 1), ~sees_previous], 1)
    bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([rows * length])]).int()
    expected = visible_keys(positions_in_documents(bounds, tokens), window)
    return bounds if torch.equal(expected, mask[:, 0]) else None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)

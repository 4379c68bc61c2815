"""Attention for a batch's distinct tokens, each of which sees the whole of its document.

Only keys and values are repeated for the documents that share them. No query is.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from moe_train.records import Sharing
from moe_train_kernels.precision import sum_dtype

EAGER_IN_BLOCKS = "eager_in_blocks"

# With transformers' attention interface: a module, queries, keys, values, a mask and options.
Attend = Callable[..., Any]


def repeated(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]`. The gradients of a row's copies add up in at least fp32."""
    wide = rows.to(sum_dtype(rows)) if rows.requires_grad else rows
    return wide.index_select(0, index.flatten()).to(rows.dtype).unflatten(0, index.shape)


def window_of(module: Any, options: dict[str, Any]) -> int | None:
    """Return how many tokens a query of this layer sees. Some families put it only in the mask."""
    if "sliding_window" in options:
        window: int | None = options["sliding_window"]
        return window
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def attend_in_blocks(
    attend: Attend,
    module: nn.Module,
    heads: tuple[Tensor, Tensor, Tensor],
    sharing: Sharing,
    options: dict[str, Any],
) -> Tensor:
    """Run an attention that takes a mask, once for each block. Return [1, N, heads, size].

    Args:
        heads: the queries, keys and values, each [1, heads, N, size].
    """
    window = window_of(module, options)
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in heads)  # [N, heads, size]
    outputs = []
    for block in sharing.blocks:
        key_positions = torch.arange(block.keys.shape[1], device=block.keys.device)
        distances = block.positions[:, None, :, None] - key_positions  # [B, 1, Q, K]
        is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
        mask = torch.zeros_like(is_hidden, dtype=queries.dtype).masked_fill_(is_hidden, -torch.inf)
        gathered = (
            repeated(queries, block.queries),
            repeated(keys, block.keys),
            repeated(values, block.keys),
        )
        mixed, _ = attend(module, *(x.transpose(1, 2) for x in gathered), mask, **options)
        outputs.append(mixed.flatten(0, 1))
    return torch.cat(outputs).index_select(0, sharing.block_places)[None]


def attend_eagerly(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    sharing: Sharing | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Run the family's own eager attention, which knows of its sinks and its capped scores."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    if sharing is not None:
        return attend_in_blocks(eager, module, (queries, keys, values), sharing, options), None
    mixed, weights = eager(module, queries, keys, values, attention_mask, **options)
    return mixed, weights


AttentionInterface.register(EAGER_IN_BLOCKS, attend_eagerly)
AttentionMaskInterface.register(EAGER_IN_BLOCKS, eager_mask)

"""A slot is one of a token's K choices. The back ends work through them sorted by expert."""

import torch
from torch import Tensor

from moe_train_kernels import native


def sort_slots(indices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """`order` [T * K] and `bounds` [E + 1]: expert e has order[bounds[e]:bounds[e + 1]]."""
    if native.serves(indices, dtypes=[torch.int64]):
        order, bounds = indices.new_empty(indices.numel()), indices.new_empty(experts + 1)
        native.call("sort_slots", len(order), experts, indices.contiguous(), order, bounds)
        return order, bounds
    chosen, order = indices.flatten().sort(stable=True)
    numbers = torch.arange(experts + 1, device=indices.device, dtype=indices.dtype)
    return order, torch.searchsorted(chosen, numbers)


def sorted_slots(weights: Tensor, order: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each sorted slot's token [T * K] and routing weight [T * K, 1]."""
    return order // weights.shape[1], weights.flatten()[order, None].to(dtype)


def slot_positions(order: Tensor) -> Tensor:
    """Where each slot stands in the sorted order."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))

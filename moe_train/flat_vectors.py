"""Nested tensors as one vector, so that one addition or one collective serves them all."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

T = TypeVar("T")


def flattened(tensors: object) -> Tensor:
    """Of tensors in tuples, lists and dicts. In float64, which holds counts exactly."""
    leaves = [tensor.detach().flatten() for tensor in tree_leaves(tensors)]
    sizes = list(map(len, leaves))
    vector = leaves[0].new_empty(sum(sizes), dtype=torch.float64)
    pairs = list(zip(vector.split(sizes), leaves, strict=True))
    for dtype in {leaf.dtype for leaf in leaves}:  # one launch for each
        parts, own = zip(*(pair for pair in pairs if pair[1].dtype == dtype), strict=True)
        torch._foreach_copy_(parts, own)
    return vector


def unflattened(vector: Tensor, like: T) -> T:
    leaves, structure = tree_flatten(like)
    parts = vector.split([tensor.numel() for tensor in leaves])
    filled: T = tree_unflatten(list(map(Tensor.view_as, parts, leaves)), structure)
    return filled

"""Nested tensors as one vector, so that one addition or one collective serves them all."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

T = TypeVar("T")


def flattened(tensors: object) -> Tensor:
    """Of tensors in tuples, lists and dicts. In float64, which holds counts exactly."""
    return torch.cat([tensor.detach().double().flatten() for tensor in tree_leaves(tensors)])


def unflattened(vector: Tensor, like: T) -> T:
    leaves, structure = tree_flatten(like)
    parts = vector.split([tensor.numel() for tensor in leaves])
    filled: T = tree_unflatten(list(map(Tensor.view_as, parts, leaves)), structure)
    return filled

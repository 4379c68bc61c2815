"""Several tensors as one vector, so that one addition or one collective serves them all."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor


def flattened(tensors: Iterable[Tensor]) -> Tensor:
    """In float64, which holds counts exactly."""
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def unflattened(vector: Tensor, like: Sequence[Tensor]) -> Iterator[Tensor]:
    return map(Tensor.view_as, vector.split([tensor.numel() for tensor in like]), like)

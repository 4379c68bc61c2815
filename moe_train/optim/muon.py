"""Muon: momentum, with each matrix's update made orthogonal."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_train.optim.matrices import MatrixOptimizer

_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_RMS = 0.2  # of an update. Matching it lets both share one learning rate and weight decay


class Muon(MatrixOptimizer):
    state_keys = ("momentum_buffer",)

    def __init__(self, groups: Any, momentum: float, **adamw: Any) -> None:
        super().__init__(groups, **adamw)
        self._momentum = momentum

    def direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - self._momentum)
        return gradient.lerp_(momentum, self._momentum)

    def transform(self, matrices: Tensor) -> Tensor:
        return orthogonalize(matrices, self.product_dtype)

    def rate_factor(self, rows: int, columns: int) -> float:
        return _ADAMW_RMS * math.sqrt(max(rows, columns))


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Bring each matrix's singular values near 1, by Newton-Schulz. [N, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _QUINTIC
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    x = x.to(dtype or x.dtype)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)

"""Muon: momentum, with each matrix's update made orthogonal."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_train.optim.matrices import MatrixOptimizer

_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_GAIN, _REACH = 2.55, 0.8  # a cubic round's factor on small values, and where they would end
_MARGIN = 1.01  # for rounding: a value above 1 could change its sign
_ADAMW_RMS = 0.2  # of an update. Matching it lets both share one learning rate and weight decay


class Muon(MatrixOptimizer):
    state_keys = ("momentum_buffer",)

    def __init__(
        self, groups: Any, momentum: float, cubic_rounds: int | None = None, **adamw: Any
    ) -> None:
        super().__init__(groups, **adamw)
        self._momentum, self._cubic_rounds = momentum, cubic_rounds

    def direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - self._momentum)
        return gradient.lerp_(momentum, self._momentum)

    def transform(self, matrices: Tensor) -> Tensor:
        return orthogonalize(matrices, self.product_dtype, self._cubic_rounds)

    def rate_factor(self, rows: int, columns: int) -> float:
        return _ADAMW_RMS * math.sqrt(max(rows, columns))


def orthogonalize(
    matrices: Tensor, dtype: torch.dtype | None = None, cubic_rounds: int | None = None
) -> Tensor:
    """Bring each matrix's singular values near 1, by Newton-Schulz. [N, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype, cubic_rounds).mT
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    x = x.to(dtype or x.dtype)
    return (_cubic(x, cubic_rounds) if cubic_rounds else _quintic(x)).to(matrices.dtype)


def _quintic(x: Tensor) -> Tensor:
    """Muon's usual iteration: 15 matmuls."""
    a, b, c = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _cubic(x: Tensor, rounds: int) -> Tensor:
    """Two matmuls a round, each with the cubic that is best for the values left to raise.

    The scaling is Chen and Chow's (2014): on [low, 1], both ends map to the next round's `low`.
    """
    gram = x @ x.mT
    # This bounds the largest value far more tightly than x's own norm does.
    bound = _MARGIN * gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-4)
    x, gram, low = x * bound.rsqrt(), gram.div_(bound), _REACH / _GAIN**rounds
    for left in reversed(range(rounds)):
        stretch = math.sqrt(3 / (1 + low + low**2))
        a, b = 1.5 * stretch, -0.5 * stretch**3
        low = a * low + b * low**3
        size = 1 / _MARGIN if left else 2 / (1 + low)  # the last centres the values on 1
        x = torch.baddbmm(x, gram, x, beta=a * size, alpha=b * size)
        gram = x @ x.mT if left else gram
    return x

"""Muon: momentum, with each matrix's update made orthogonal."""

import math
from typing import Any

from torch import Tensor

from moe_train.optim.matrices import MatrixOptimizer
from moe_train_kernels.newton_schulz import orthogonalize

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

"""The expert op's inputs, as its back ends take them.

A back end has `forward(problem)`, which gives the output and H, and
`backward(problem, grad, H, destination)`, which gives the gradients of `hidden`, `weights` and
the four factors, in any dtype.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Stack(NamedTuple):
    """Each expert's matrix counts as `weight + b @ a`, which is never formed. r may be 0."""

    weight: Tensor  # [E, out, in] in any dtype, or quantised; a back end expands what it needs
    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]

    @property
    def rank(self) -> int:
        return self.a.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.a), self.b.shape[1], self.a.shape[2]


class Problem(NamedTuple):
    """Contiguous. The adapters have the dtype of `hidden`, in which everything is multiplied."""

    hidden: Tensor
    weights: Tensor
    gate_up: Stack
    down: Stack
    order: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Problem":
        """From `hidden`, `weights`, the four factors, the two matrices, `order` and `bounds`."""
        hidden, weights, *factors, gate_up, down, order, bounds = (x.contiguous() for x in tensors)
        a1, b1, a2, b2 = (factor.to(hidden.dtype) for factor in factors)
        return cls(hidden, weights, Stack(gate_up, a1, b1), Stack(down, a2, b2), order, bounds)

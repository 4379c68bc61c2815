"""The expert op's inputs, as its back ends take them.

A back end has `forward(problem)`, which gives the output and H, and
`backward(problem, grad, H, destination)`, which gives the gradients of `hidden`, `weights`, the
four factors and `bias`, in any dtype. H's columns are in the order of the first matrix's outputs,
except in the back ends of `other_kernels.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_train_kernels.matrices import Matrix, decoded
from moe_train_kernels.variants import SWIGLU, Variant


class Stack(NamedTuple):
    """Each expert's matrix counts as `weight + b @ a`, which is never formed. r may be 0."""

    weight: Matrix  # [E, out, in] unless transposed. A tensor may have any floating-point dtype
    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]
    transposed: bool

    @property
    def rank(self) -> int:
        return self.a.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.a), self.b.shape[1], self.a.shape[2]

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self.a, self.b

    @property
    def is_stored_transposed(self) -> bool:
        """Whether the rows that lie in memory are those of [in, out]."""
        is_flipped = not isinstance(self.weight, Tensor) and self.weight.is_flipped
        return self.transposed != is_flipped

    def expanded(self, dtype: torch.dtype, expert: int | slice = slice(None)) -> Tensor:
        """The weight as [E, out, in], or one expert's as [out, in]."""
        return self.upright(decoded(self.weight, dtype, expert))

    def upright(self, stored: Tensor) -> Tensor:
        """A view [..., out, in] of a tensor that is laid out as the weight is."""
        return stored.mT if self.transposed else stored


class Problem(NamedTuple):
    """Contiguous. Adapters and bias have the dtype of `hidden`, in which all is multiplied."""

    hidden: Tensor
    weights: Tensor
    gate_up: Stack
    down: Stack
    order: Tensor
    bounds: Tensor
    bias: Tensor  # the first matrix's, [E, out], or [E, 0] for none
    variant: Variant
    has_backward: bool = True  # if not, `forward` may give an H with no rows

    @classmethod
    def of(cls, inputs: Sequence[Any], variant: Variant = SWIGLU) -> "Problem":
        """From `hidden`, `weights`, four factors, `bias`, two matrices, `order` and `bounds`."""
        contiguous = (x.contiguous() if isinstance(x, Tensor) else x for x in inputs)
        hidden, weights, *small, first, second, order, bounds = contiguous
        a1, b1, a2, b2, bias = (x.to(hidden.dtype) for x in small)
        stacks = Stack(first, a1, b1, variant.transposed), Stack(second, a2, b2, variant.transposed)
        return cls(hidden, weights, *stacks, order, bounds, bias, variant)

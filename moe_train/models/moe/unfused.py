"""Runs experts that are not on the fused op, with all that the op does around their maths.

Frozen stacks are decoded and given their adapters a few experts at a time, and again in backward.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_train.models.held_weights import learns
from moe_train_kernels.destinations import in_fixed_order
from moe_train_kernels.matrices import Lent, Matrix, Weight, decoded
from moe_train_kernels.precision import sum_dtype

# How many frozen weights are decoded at once. A GPU wants few, large matmuls.
_DECODED_ON_A_CPU = 2**24
_DECODED_ON_A_GPU = 2**27


@dataclass(frozen=True)
class UnfusedExperts:
    """The maths and the weights of one call of a layer's experts.

    Attributes:
        compute: as `Experts` has it.
        adapters: by the name of a stack, A and B, whose product is added to it.
        is_transposed: the matrices are [E, in, out].
        is_divisible: `compute` may be given only some of the experts.
    """

    compute: Callable[..., Tensor]
    stacks: Mapping[str, Weight]
    adapters: Mapping[str, tuple[Tensor, Tensor]]
    is_transposed: bool
    is_divisible: bool

    def __call__(self, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        learning = {name: stack for name, stack in self.stacks.items() if learns(stack)}
        factors = chain.from_iterable(self.adapters.values())
        parameters = in_fixed_order([*learning.values(), *factors])
        zero, hidden, weights, *rest = _Together.apply(hidden, weights, *parameters)
        joined = iter(rest)
        stacks = {**self.stacks, **{name: next(joined) for name in learning}}
        adapters = {name: (next(joined), next(joined)) for name in self.adapters}
        experts = replace(self, stacks=stacks, adapters=adapters)
        output: Tensor = experts._run(hidden, indices, weights) + zero
        return output

    def _run(self, hidden: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        count = next(iter(self.stacks.values())).shape[0]
        size = self._experts_at_once(hidden) or count
        if size >= count:
            return self._run_some(slice(0, count), hidden, indices, weights)
        output = torch.zeros_like(hidden, dtype=sum_dtype(hidden))
        for some, slots in _slots_of_runs(indices, count, size):
            tokens = slots // indices.shape[1]
            routes = indices.flatten()[slots, None] - some.start, weights.flatten()[slots, None]
            part = self._run_some(some, hidden[tokens], *routes)
            output = output.index_add(0, tokens, part.to(output.dtype))
        return output.to(hidden.dtype)

    def _experts_at_once(self, hidden: Tensor) -> int | None:
        """Return how many experts' frozen weights may be decoded together, or None for all."""
        frozen = [x.shape for x in self.stacks.values() if len(x.shape) == 3 and not learns(x)]
        if not (frozen and self.is_divisible):
            return None
        room = _DECODED_ON_A_CPU if hidden.is_cpu else _DECODED_ON_A_GPU
        return max(1, room // sum(math.prod(shape[1:]) for shape in frozen))

    def _run_some(self, some: slice, hidden: Tensor, *routes: Tensor) -> Tensor:
        """Compute a run of experts. Backward makes any copies of their weights again."""

        def compute(hidden: Tensor, *routes: Tensor) -> Tensor:
            merged = self._merged(some, hidden.dtype)
            return self.compute(hidden, *routes, **merged)

        stacks = self.stacks.values()
        are_ready = all(isinstance(x, Tensor) and x.itemsize >= hidden.itemsize for x in stacks)
        if are_ready and not self.adapters:
            return compute(hidden, *routes)
        output: Tensor = checkpoint(compute, hidden, *routes, use_reentrant=False)
        return output

    def _merged(self, some: slice, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return a run of experts' part of each stack, decoded and with its adapter added."""
        merged = {}
        with ExitStack() as loans:
            for name, stack in self.stacks.items():
                if isinstance(stack, Lent):
                    matrix = loans.enter_context(_loan_of(stack, some))
                    part = decoded(matrix, dtype, some).clone()  # it outlives the loan
                elif learns(stack):  # even a slice of all of it would copy its gradient
                    part = stack if some == slice(0, len(stack)) else stack[some]
                else:
                    part = decoded(stack, dtype, some)
                if name in self.adapters:
                    a, b = self.adapters[name]
                    change = b[some] @ a[some]
                    part = part + (change.mT if self.is_transposed else change)
                merged[name] = part.contiguous()
        return merged


def _loan_of(stack: Lent, some: slice) -> AbstractContextManager[Matrix]:
    busy = torch.zeros(stack.shape[0], dtype=torch.bool, device=stack.device)
    busy[some] = True
    return stack.borrow(busy, slots=some.stop - some.start)


def _slots_of_runs(indices: Tensor, count: int, size: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield each run of `size` experts that has tokens, with its places in the flat indices."""
    experts, order = indices.flatten().sort(stable=True)
    starts = range(0, count, size)
    bounds = torch.searchsorted(experts, experts.new_tensor([*starts, count])).tolist()
    for start, (first, last) in zip(starts, pairwise(bounds), strict=True):
        if first < last:
            yield slice(start, min(start + size, count)), order[first:last]


class _Together(torch.autograd.Function):
    """Gives every input a gradient, all at one moment, whichever of them the experts have used.

    Ranks that differed in either would reduce or exchange the wrong tensors together.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return a zero to add to the experts' output, and then the tensors."""
        views = [tensor.view_as(tensor) for tensor in tensors]
        pairs = zip(views, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*(view for view, needs_grad in pairs if not needs_grad))
        return tensors[0].new_zeros(()), *views

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads

"""The expert op in C++, for fp32 and bf16 on a CPU. Shapes are those of `experts.py`."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_train_kernels import native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import Destination
from moe_train_kernels.matrices import decoded
from moe_train_kernels.stacks import Problem
from moe_train_kernels.variants import Variant

DTYPES = torch.float32, torch.bfloat16
_EXPANDED_AT_ONCE = 2**20  # weights for each thread, or one expert's if that is more


def check(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu" or dtype not in DTYPES:
        raise Unavailable("it is for fp32 and bf16 on a CPU")
    native.library()


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    output = torch.zeros(p.hidden.shape, dtype=torch.float32)
    projected = p.hidden.new_empty(len(p.order), p.gate_up.shape[1])
    projected[int(p.bounds[-1]) :] = 0  # the empty slots
    for experts in _parts(p):
        native.call("experts_forward", *_arguments(p, experts), output, projected)
    return output.to(p.hidden.dtype), projected


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    grads = [torch.zeros(x.shape, dtype=torch.float32) for x in (p.hidden, p.weights)]
    stacks = p.gate_up, p.down
    # For each expert, the rows of A, then those of B', then any bias.
    sizes = [[s.rank * s.a.shape[2], s.rank * s.b.shape[1]] for s in stacks]
    sizes[0].append(p.bias.shape[1])
    small = [grads[0].new_zeros(len(p.bias), sum(own)) for own in sizes]
    for experts in _parts(p):
        totals = [total[experts] for total in into[:2]] if into else []
        wide = [total.float() for total in totals]
        destination = (*wide, into.modes[experts]) if into else (None, None, None)
        outputs = *grads, *destination, *(own[experts] for own in small)
        native.call("experts_backward", *_arguments(p, experts), projected, grad, *outputs)
        for total, result in zip(totals, wide, strict=True):
            total.copy_(result)  # nothing, in fp32
    (a1, b1, bias), (a2, b2) = (
        own.split_with_sizes(size, 1) for own, size in zip(small, sizes, strict=True)
    )
    for stack, a, b in (p.gate_up, a1, b1), (p.down, a2, b2):
        grads += a.view(stack.a.shape), b.view(stack.b.mT.shape).mT
    return [*grads, bias]


def _parts(p: Problem) -> Iterator[slice]:
    """The experts to take at once: all of them, unless their weights must be expanded first.

    Between fp32 and bf16, the kernel casts each block of a weight as it reads it.
    """
    count, width, inner = p.down.shape
    size = torch.get_num_threads() * -(-_EXPANDED_AT_ONCE // (3 * width * inner))
    size = (
        count
        if {getattr(s.weight, "dtype", None) for s in (p.gate_up, p.down)} <= {*DTYPES}
        else size
    )
    return (slice(first, min(count, first + size)) for first in range(0, count, size))


def _arguments(p: Problem, experts: slice) -> tuple[int | Tensor | None, ...]:
    dtype, stacks = p.hidden.dtype, (p.gate_up, p.down)
    bounds = p.bounds[experts.start : experts.stop + 1]
    kinds = [getattr(stack.weight, "dtype", None) for stack in stacks]
    matrices = [
        decoded(stack.weight, kind if kind in DTYPES else dtype, experts).contiguous()
        for stack, kind in zip(stacks, kinds, strict=True)
    ]
    return (
        dtype == torch.bfloat16,
        *p.weights.shape,
        *p.down.shape[1:],
        len(bounds) - 1,
        *(stack.rank for stack in stacks),
        p.hidden,
        p.weights.float(),
        p.order,
        bounds,
        *matrices,
        *(matrix.itemsize for matrix in matrices),
        *(x[experts] if stack.rank else None for stack in stacks for x in stack.factors),
        p.bias[experts] if p.variant.biased else None,
        _struct(p.variant),
    )


@functools.cache
def _struct(variant: Variant) -> Tensor:
    return torch.tensor(variant.numbers(), dtype=torch.float32, device="cpu")

"""The expert op in C++, for fp32 and bf16 on a CPU. Shapes are those of `experts.py`."""

import torch
from torch import Tensor

from moe_train_kernels import native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import Destination
from moe_train_kernels.native.matrices import describe, describe_variant
from moe_train_kernels.stacks import Problem

DTYPES = native.PRODUCT_DTYPES


def check(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu" or dtype not in DTYPES:
        raise Unavailable("it is for fp32 and bf16 on a CPU")
    native.library()


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    output = torch.zeros(p.hidden.shape, dtype=torch.float32)
    projected = p.hidden.new_empty(len(p.order) if p.has_backward else 0, p.gate_up.shape[1])
    projected[int(p.bounds[-1]) :] = 0  # the empty slots
    native.call("experts_forward", *_arguments(p), output, projected if p.has_backward else None)
    return output.to(p.hidden.dtype), projected


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    grads = [torch.zeros(x.shape, dtype=torch.float32) for x in (p.hidden, p.weights)]
    stacks = p.gate_up, p.down
    # For each expert, the rows of A, then those of B', then any bias.
    sizes = [[s.rank * s.a.shape[2], s.rank * s.b.shape[1]] for s in stacks]
    sizes[0].append(p.bias.shape[1])
    small = [grads[0].new_zeros(len(p.bias), sum(parts)) for parts in sizes]
    totals = into[:2] if into else ()
    wide = [total.float() for total in totals]
    destination = (*wide, into.modes) if into else (None, None, None)
    native.call("experts_backward", *_arguments(p), projected, grad, *grads, *destination, *small)
    for total, result in zip(totals, wide, strict=True):
        total.copy_(result)  # nothing, in fp32
    (a1, b1, bias), (a2, b2) = (
        joined.split_with_sizes(parts, 1) for joined, parts in zip(small, sizes, strict=True)
    )
    for stack, a, b in (p.gate_up, a1, b1), (p.down, a2, b2):
        grads += a.view(stack.a.shape), b.view(stack.b.mT.shape).mT
    return [*grads, bias]


def _arguments(p: Problem) -> tuple[native.Argument, ...]:
    dtype = p.hidden.dtype
    stacks = p.gate_up, p.down
    experts, width, inner = p.down.shape
    return (
        dtype == torch.bfloat16,
        *p.weights.shape,
        width,
        inner,
        experts,
        *(stack.rank for stack in stacks),
        p.hidden,
        p.weights.float(),
        p.order,
        p.bounds,
        *(describe(stack.weight, dtype, stack.transposed) for stack in stacks),
        *(factor if stack.rank else None for stack in stacks for factor in stack.factors),
        p.bias if p.variant.biased else None,
        describe_variant(p.variant),
    )

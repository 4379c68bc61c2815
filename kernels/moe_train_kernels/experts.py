"""The expert op: gather, SwiGLU, weighting and scatter as one differentiable operator.

T tokens of width d, E experts of width n, K slots per token. Backward needs only the inputs, the
sort order and H, the first product. The gathered inputs and the experts' outputs are never kept.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels.destinations import Destination, Passes
from moe_train_kernels.precision import on_device_of, product_dtype
from moe_train_kernels.selection import choose_backend, load_backend
from moe_train_kernels.slots import sort_slots


def swiglu_experts(
    hidden: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    *,
    backend: str = "auto",
    trained: Tensor | None = None,
    passes: Passes | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' SwiGLU outputs, [T, d].

    Args:
        hidden: [T, d].
        indices: [T, K] expert numbers, from 0. A number >= E is an empty slot.
        weights: [T, K] routing weights.
        gate_up_proj: [E, 2n, d], the gate half first.
        down_proj: [E, d, n].
        backend: `native`, `triton`, `grouped` or `torch`. `auto` checks them on first use, and
            takes the fastest correct one.
        trained: [E] booleans. The other experts' weights get a gradient of zero, at no cost.
        passes: one object for several calls on the same weights, each reading the one before.
    """
    _check_shapes(hidden, indices, weights, gate_up_proj, down_proj)
    dtype = product_dtype(hidden)
    order, bounds = sort_slots(indices, len(down_proj))
    matrices = (
        # The op casts fp32 weights itself, each way. A copy saved for backward would be one more
        # of every layer's experts, and would outlive the weights that FSDP2 frees.
        matrix if matrix.dtype == torch.float32 and dtype.itemsize == 2 else matrix.to(dtype)
        for matrix in (gate_up_proj, down_proj)
    )
    inputs = hidden.to(dtype), weights, *matrices, order, bounds, trained, backend
    output: Tensor = _forward(*inputs)[0] if passes is None else _OnePass.apply(*inputs, passes)
    return output


def _check_shapes(
    hidden: Tensor, indices: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor
) -> None:
    if len(devices := {x.device for x in (hidden, indices, weights, gate_up_proj, down_proj)}) > 1:
        raise ValueError(f"the tensors must be on one device, not on {devices}")
    if down_proj.ndim == 3 and indices.ndim == 2:
        experts, width, inner = down_proj.shape
        if (
            hidden.shape == (len(indices), width)
            and weights.shape == indices.shape
            and gate_up_proj.shape == (experts, 2 * inner, width)
        ):
            return
    given = [list(tensor.shape) for tensor in (hidden, indices, weights, gate_up_proj, down_proj)]
    raise ValueError(f"expected shapes [T, d], [T, K], [T, K], [E, 2n, d], [E, d, n]; got {given}")


@torch.library.custom_op("moe_train::experts", mutates_args=())
def _forward(
    hidden: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    order: Tensor,
    bounds: Tensor,
    trained: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The output [T, d], and H [T * K, 2n] in sorted order."""
    if bounds.is_cpu and bounds[0] > 0:  # on a GPU, looking would stall the queue
        raise IndexError("an expert index is negative; mark an empty slot with an index >= E")
    inputs = _prepared(hidden, weights, gate_up, down, order, bounds)
    with on_device_of(hidden):
        results: tuple[Tensor, Tensor] = _resolve(backend, inputs).forward(*inputs)
    return results


@torch.library.custom_op("moe_train::experts_backward", mutates_args=())
def _backward(
    grad: Tensor, saved: list[Tensor], trained: Tensor | None, backend: str, frozen: bool
) -> list[Tensor]:
    """The gradients of `hidden` and `weights` and, unless they are frozen, of the matrices."""
    into = None if frozen else Destination.like(saved[2], saved[3], trained)
    return [*_run_backward(grad, saved, backend, into), *(into[:2] if into else ())]


def _run_backward(
    grad: Tensor, saved: list[Tensor], backend: str, into: Destination | None
) -> list[Tensor]:
    saved = _prepared(*saved)
    with on_device_of(grad):
        return list(_resolve(backend, saved).backward(grad.contiguous(), *saved, into))


def _prepared(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor
) -> list[Tensor]:
    """As the back ends take them. Only the weights' gradients may be wider than `hidden`."""
    matrices = gate_up.to(hidden.dtype), down.to(hidden.dtype)
    return [tensor.contiguous() for tensor in (hidden, weights, *matrices, *others)]


def _resolve(backend: str, inputs: list[Tensor]) -> ModuleType:
    hidden, weights, _, down, *_ = inputs
    if not weights.numel():
        backend = "torch"  # the others need not handle a problem with nothing in it
    elif backend == "auto":
        backend = choose_backend(hidden.device, hidden.dtype, down.shape, *weights.shape)
    return load_backend(backend, hidden.device, hidden.dtype)


@_forward.register_fake
def _forward_shapes(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(weights.numel(), gate_up.shape[1])


@_backward.register_fake
def _backward_shapes(
    grad: Tensor, saved: list[Tensor], trained: Tensor | None, backend: str, frozen: bool
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[: 2 if frozen else 4]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.trained, ctx.backend = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient the size of H


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    frozen = not any(ctx.needs_input_grad[2:4])
    grads = _backward(grad, list(ctx.saved_tensors), ctx.trained, ctx.backend, frozen)
    return *grads, *[None] * (8 - len(grads))


_forward.register_autograd(_differentiate, setup_context=_save)


class _OnePass(torch.autograd.Function):
    """The first call's backward runs last, and hands on the weights' gradient from all calls."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.trained, ctx.backend, ctx.passes = inputs
        ctx.is_first, ctx.passes.calls = not ctx.passes.calls, ctx.passes.calls + 1
        output: Tensor
        output, projected = _forward(*inputs[:-1])
        ctx.save_for_backward(*tensors, projected)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, into = list(ctx.saved_tensors), None
        if any(ctx.needs_input_grad[2:4]):
            into = ctx.passes.destination(
                *saved[2:4], ctx.trained, saved[5].diff() > 0, ctx.is_first
            )
        grads = _run_backward(grad, saved, ctx.backend, into)
        grads += into[:2] if into and ctx.is_first else ()
        return *grads, *[None] * (9 - len(grads))

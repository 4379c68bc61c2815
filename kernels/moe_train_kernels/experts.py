"""The expert op: gather, MLP, weighting and scatter as one differentiable operator.

T tokens of width d, E experts of width n, K slots per token. Backward needs only the inputs, the
sort order and H, the first product. The gathered inputs and the experts' outputs are never kept.
"""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels.destinations import Destination, Passes
from moe_train_kernels.precision import on_device_of, product_dtype
from moe_train_kernels.quantization import full_shape
from moe_train_kernels.selection import choose_backend, load_backend
from moe_train_kernels.slots import sort_slots
from moe_train_kernels.stacks import Problem
from moe_train_kernels.variants import SWIGLU, Variant

Shape = tuple[int, ...]
_MATRICES = slice(7, 9)  # among the tensors of `Problem.of`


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
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
    variant: Variant = SWIGLU,
    biases: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, d].

    Args:
        hidden: [T, d].
        indices: [T, K] expert numbers, from 0. A number >= E is an empty slot.
        weights: [T, K] routing weights.
        gate_up_proj: [E, 2n, d], the gate half first. In any dtype, or as `quantize` gives it.
        down_proj: [E, d, n], likewise.
        backend: `native`, `triton`, `grouped` or `torch`. `auto` checks them on first use, and
            takes the fastest correct one.
        trained: [E] booleans. The other experts' weights get a gradient of zero, at no cost.
        passes: one object for several calls on the same weights, each reading the one before.
        gate_up_lora: A [E, r, d] and B [E, 2n, r]. The matrices count as `gate_up_proj + B @ A`.
        down_lora: A [E, r, n] and B [E, d, r], likewise.
        variant: for experts other than plain SwiGLU. Without a gate, read n for 2n. If it is
            transposed, the two matrices are, and their factors are not.
        biases: [E, 2n] and [E, d], if the variant is biased.
    """
    first, second = (_upright_shape(matrix, variant) for matrix in (gate_up_proj, down_proj))
    _check_shapes(hidden, indices, weights, first, second, variant)
    given = hidden, indices, weights, gate_up_proj, down_proj, *(biases or ())
    if len(devices := {tensor.device for tensor in given}) > 1:
        raise ValueError(f"the tensors must be on one device, not on {devices}")
    device = hidden.device
    small = [*_factors(gate_up_lora, first, device), *_factors(down_lora, second, device)]
    bias, down_bias = _biases(biases, variant, [first[:2], second[:2]], trained, device)
    # The back ends cast the matrices, each way. A copy saved for backward would be one more of
    # every layer's experts, and would outlive the weights that FSDP2 frees.
    tensors = [hidden.to(product_dtype(hidden)), weights, *small, bias, gate_up_proj, down_proj]
    tensors += sort_slots(indices, len(down_proj))
    if passes is None:
        output: Tensor = _forward(tensors, trained, backend, variant.numbers())[0]
    else:
        output = _OnePass.apply(trained, backend, variant.numbers(), passes, *tensors)
    return _plus_bias(output, indices, weights, down_bias) if variant.biased else output


def _upright_shape(matrix: Tensor, variant: Variant) -> Shape:
    """[E, out, in], however it is stored."""
    shape = full_shape(matrix.shape, matrix.dtype)
    return (*shape[:1], *shape[:0:-1]) if variant.transposed else shape


def _check_shapes(
    hidden: Tensor, indices: Tensor, weights: Tensor, first: Shape, second: Shape, variant: Variant
) -> None:
    if len(second) == 3 and indices.ndim == 2:
        experts, width, inner = second
        if (
            hidden.shape == (len(indices), width)
            and weights.shape == indices.shape
            and first == (experts, (1 + variant.gated) * inner, width)
        ):
            return
    given = [list(shape) for shape in (hidden.shape, indices.shape, weights.shape, first, second)]
    raise ValueError(
        f"expected shapes [T, d], [T, K], [T, K], [E, {'2n' if variant.gated else 'n'}, d], "
        f"[E, d, n]; got {given}{' after transposing' if variant.transposed else ''}"
    )


def _factors(
    lora: tuple[Tensor, Tensor] | None, shape: Shape, device: torch.device
) -> tuple[Tensor, Tensor]:
    experts, rows, columns = shape
    if lora is None:
        none = torch.empty(experts, 0, columns, device=device)
        return none, none.new_empty(experts, rows, 0)
    (a, b), rank = lora, lora[1].shape[-1]
    fits = (a.shape, b.shape) == ((experts, rank, columns), (experts, rows, rank))
    if not fits or not a.device == b.device == device:
        raise ValueError(
            f"the adapter of a stack {list(shape)} must be on its device, with the shapes "
            f"[{experts}, r, {columns}] and [{experts}, {rows}, r]; got {list(a.shape)} and "
            f"{list(b.shape)}"
        )
    return lora


def _biases(
    biases: tuple[Tensor, Tensor] | None,
    variant: Variant,
    shapes: list[Shape],
    trained: Tensor | None,
    device: torch.device,
) -> list[Tensor]:
    given, wanted = [tuple(x.shape) for x in biases or ()], shapes if variant.biased else []
    if given != wanted:
        raise ValueError(f"with biased={variant.biased}, expected biases {wanted}; got {given}")
    if biases is None:
        return [torch.empty(shapes[0][0], 0, device=device)] * 2
    return [x if trained is None else x.where(trained[:, None], x.detach()) for x in biases]


def _plus_bias(output: Tensor, indices: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """The second bias is linear in the routing weights, so one matmul adds it for any back end."""
    experts = len(bias)
    shares = output.new_zeros(len(output), experts + 1)  # the last column takes the empty slots
    shares = shares.scatter_add(1, indices.clamp(max=experts).long(), weights.to(output.dtype))
    return output.addmm(shares[:, :experts], bias.to(output.dtype))


@torch.library.custom_op("moe_train::experts", mutates_args=())
def _forward(
    tensors: list[Tensor], trained: Tensor | None, backend: str, variant: list[float]
) -> tuple[Tensor, Tensor]:
    """The output [T, d], and H [T * K, 2n] in sorted order. `Problem.of` lists the tensors."""
    problem = Problem.of(tensors, _variant(*variant))
    if problem.bounds.is_cpu and problem.bounds[0] > 0:  # on a GPU, looking would stall the queue
        raise IndexError("an expert index is negative; mark an empty slot with an index >= E")
    with on_device_of(problem.hidden):
        results: tuple[Tensor, Tensor] = _resolve(backend, problem).forward(problem)
    return results


@torch.library.custom_op("moe_train::experts_backward", mutates_args=())
def _backward(
    grad: Tensor,
    saved: list[Tensor],
    trained: Tensor | None,
    backend: str,
    variant: list[float],
    frozen: bool,
) -> list[Tensor]:
    """The gradients of the first tensors and, unless they are frozen, of the matrices."""
    gate_up, down = saved[_MATRICES]
    into = None if frozen else Destination.like(gate_up, down, trained)
    return [*_run_backward(grad, saved, backend, variant, into), *(into[:2] if into else ())]


def _run_backward(
    grad: Tensor, saved: list[Tensor], backend: str, variant: list[float], into: Destination | None
) -> list[Tensor]:
    problem, projected = Problem.of(saved[:-1], _variant(*variant)), saved[-1]
    with on_device_of(grad):
        grads = _resolve(backend, problem).backward(problem, grad.contiguous(), projected, into)
    # Copied unless they own their memory, since an op's results may not share any.
    return [
        own.to(like.dtype, copy=n > 1, memory_format=torch.contiguous_format)
        for n, (own, like) in enumerate(zip(grads, saved, strict=False))
    ]


@functools.cache
def _variant(*numbers: float) -> Variant:
    return Variant.of(numbers)


def _resolve(backend: str, problem: Problem) -> ModuleType:
    hidden, weights, gate_up, down, *_ = problem
    if not weights.numel():
        backend = "torch"  # the others need not handle a problem with nothing in it
    elif backend == "auto":
        rank = max(gate_up.rank, down.rank)
        tokens, top_k = weights.shape
        backend = choose_backend(
            hidden.device, hidden.dtype, down.shape, tokens, top_k, rank, problem.variant
        )
    return load_backend(backend, hidden.device, hidden.dtype)


@_forward.register_fake
def _forward_shapes(tensors: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    hidden, weights, _a, b, *_others = tensors  # B has a row for each column of H
    return hidden.new_empty(hidden.shape), hidden.new_empty(weights.numel(), b.shape[1])


@_backward.register_fake
def _backward_shapes(
    grad: Tensor,
    saved: list[Tensor],
    trained: Tensor | None,
    backend: str,
    variant: list[float],
    frozen: bool,
) -> list[Tensor]:
    learning = saved[: _MATRICES.start if frozen else _MATRICES.stop]
    return [tensor.new_empty(tensor.shape) for tensor in learning]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.trained, ctx.backend, ctx.variant = inputs
    ctx.frozen = not any(matrix.requires_grad for matrix in tensors[_MATRICES])
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient the size of H


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    grads = _backward(grad, saved, ctx.trained, ctx.backend, ctx.variant, ctx.frozen)
    return [*grads, *[None] * (len(saved) - 1 - len(grads))], None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


class _OnePass(torch.autograd.Function):
    """The first call's backward runs last, and hands on the weights' gradient from all calls."""

    @staticmethod
    def forward(
        ctx: Any,
        trained: Tensor | None,
        backend: str,
        variant: list[float],
        passes: Passes,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.trained, ctx.backend, ctx.variant, ctx.passes = trained, backend, variant, passes
        ctx.is_first, passes.calls = not passes.calls, passes.calls + 1
        output: Tensor
        output, projected = _forward(list(tensors), trained, backend, variant)
        ctx.save_for_backward(*tensors, projected)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, into = list(ctx.saved_tensors), None
        if any(ctx.needs_input_grad[4:][_MATRICES]):
            busy = saved[-2].diff() > 0
            into = ctx.passes.destination(*saved[_MATRICES], ctx.trained, busy, ctx.is_first)
        grads = _run_backward(grad, saved, ctx.backend, ctx.variant, into)
        grads += into[:2] if into and ctx.is_first else ()
        return None, None, None, None, *grads, *[None] * (len(saved) - 1 - len(grads))

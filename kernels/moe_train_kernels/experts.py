"""The expert op: gather, MLP, weighting and scatter as one differentiable operator.

T tokens of width d, E experts of width n, K slots per token. Backward needs only the inputs, the
sort order and H, the first product. The gathered inputs and the experts' outputs are never kept.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import few_tokens, native
from moe_train_kernels.affine import Affine
from moe_train_kernels.destinations import Destination, Passes, in_fixed_order
from moe_train_kernels.experts_arguments import (
    check_shapes,
    checked_biases,
    checked_factors,
    upright_shape,
)
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import (
    Lent,
    Matrix,
    Quantized,
    Weight,
    borrowed,
    decoded,
    encoding_of,
)
from moe_train_kernels.precision import on_device_of, product_dtype
from moe_train_kernels.selection import choose_backend, load_backend
from moe_train_kernels.slots import sort_slots
from moe_train_kernels.stacks import Problem
from moe_train_kernels.variants import SWIGLU, Variant

# Among the tensors of `Problem.of`.
_FACTORS_B = 3, 5
_MATRICES = slice(7, 9)

Scales = tuple[float, float]  # of the two adapters


def swiglu_experts(
    hidden: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up_proj: Weight,
    down_proj: Weight,
    *,
    backend: str = "auto",
    trained: Tensor | None = None,
    passes: Passes | None = None,
    gate_up_lora: tuple[Tensor, Tensor] | None = None,
    down_lora: tuple[Tensor, Tensor] | None = None,
    lora_scales: Scales = (1.0, 1.0),
    variant: Variant = SWIGLU,
    biases: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, d].

    Args:
        hidden: [T, d].
        indices: [T, K] expert numbers, from 0. A number >= E is an empty slot.
        weights: [T, K] routing weights.
        gate_up_proj: [E, 2n, d], the gate half first. A tensor of any floating-point dtype, or if
            it is frozen, any form in `matrices.py`.
        down_proj: [E, d, n], likewise.
        backend: `native`, `triton`, `grouped` or `torch`. `auto` checks them on first use, and
            takes the fastest correct one.
        trained: [E] booleans. The other experts' weights get a gradient of zero, at no cost.
        passes: one object for several calls on the same weights, each reading the one before.
        gate_up_lora: A [E, r, d] and B [E, 2n, r]. The matrices count as `gate_up_proj + B @ A`.
        down_lora: A [E, r, n] and B [E, d, r], likewise.
        lora_scales: what each B is multiplied by. Backward then keeps no scaled copy of it.
        variant: for experts other than plain SwiGLU. Without a gate, read n for 2n. If it is
            transposed, the two matrices are, and their factors are not.
        biases: [E, 2n] and [E, d], if the variant is biased.
    """
    first, second = (upright_shape(matrix, variant) for matrix in (gate_up_proj, down_proj))
    check_shapes(hidden, indices, weights, first, second, variant)
    given = hidden, indices, weights, gate_up_proj, down_proj, *(biases or ())
    if len(devices := {tensor.device for tensor in given}) > 1:
        raise ValueError(f"the tensors must be on one device, not on {devices}")
    device = hidden.device
    small = [
        *checked_factors(gate_up_lora, first, device),
        *checked_factors(down_lora, second, device),
    ]
    bias, down_bias = checked_biases(biases, variant, [first[:2], second[:2]], trained, device)
    # The back ends cast the matrices, each way. A copy saved for backward would be one more of
    # every layer's experts, and would outlive the weights that FSDP2 frees.
    hidden = hidden.to(product_dtype(hidden))
    leading = [hidden, weights, *small, bias]
    matrices = [gate_up_proj, down_proj]
    rank = max(small[0].shape[1], small[2].shape[1])
    few = few_tokens.back_end(hidden, matrices, [*leading, down_bias], rank, backend)
    if few and weights.numel():
        with _borrowed_stacks(matrices, indices) as at_hand:
            parts = at_hand, biases or (None, None), (gate_up_lora, down_lora), lora_scales
            affines = (Affine(*own, variant.transposed) for own in zip(*parts, strict=True))
            output: Tensor = few.experts(hidden, indices, weights, *affines, variant)
            return output
    leading[2:] = in_fixed_order(leading[2:])
    slots = sort_slots(indices, second[0])
    if any(isinstance(matrix, Tensor) and matrix.requires_grad for matrix in matrices):
        matrices = [_as_tensor(matrix, hidden.dtype) for matrix in matrices]
    held, numbers = _held(matrices, variant)
    numbers += map(float, lora_scales)
    tensors = [*leading, *held, *slots]
    if len(held) < len(matrices):
        output = _run_borrowing(backend, variant, lora_scales, matrices, [*leading, *slots])
    elif passes is None and not _is_direct(hidden):
        output = _forward(tensors, trained, backend, numbers)[0]
    else:
        output = _OnePass.apply(trained, backend, numbers, passes, *tensors)
    return _plus_bias(output, indices, weights, down_bias) if variant.biased else output


def _is_direct(hidden: Tensor) -> bool:
    """Whether to bypass torch's dispatcher, which costs as much as a small layer does on a CPU."""
    return native.serves(hidden, dtypes=native.PRODUCT_DTYPES)


@contextmanager
def _borrowed_stacks(stacks: Sequence[Weight], indices: Tensor) -> Iterator[tuple[Matrix, Matrix]]:
    """Return a context within which the experts that `indices` name may be read."""
    busy = None
    if any(isinstance(stack, Lent) for stack in stacks):
        numbers = torch.arange(stacks[0].shape[0], device=indices.device)
        busy = (indices.reshape(-1, 1) == numbers).any(0)
    gate_up, down = (borrowed(stack, busy, indices.numel()) for stack in stacks)
    with gate_up as first, down as second:
        yield first, second


def _as_tensor(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Decode a frozen matrix beside a trained one, as the back ends give both gradients or none."""
    if isinstance(weight, Tensor):
        return weight
    with borrowed(weight) as matrix:
        return decoded(matrix, dtype).clone(memory_format=torch.contiguous_format)


def _held(matrices: Sequence[Weight], variant: Variant) -> tuple[list[Tensor], list[float]]:
    """Return the matrices that are one tensor each, and the numbers that `_problem` reads."""
    tensors = []
    numbers = variant.numbers()
    for matrix in matrices:
        encoding = matrix.encoding.numbers() if isinstance(matrix, Quantized) else []
        numbers += [float(len(encoding)), *encoding]
        if isinstance(matrix, Tensor | Quantized):
            tensors.append(matrix.rows if isinstance(matrix, Quantized) else matrix)
    return tensors, numbers


def _problem(tensors: Sequence[Tensor], numbers: Sequence[float]) -> Problem:
    """Return the problem of an op's arguments, whose last two numbers are the adapters' scales."""
    variant, encodings = _records(*numbers[:-2])
    inputs: list[Any] = _scaled(tensors, numbers[-2:])
    inputs[_MATRICES] = (
        Quantized(rows.contiguous(), encoding) if encoding else rows
        for rows, encoding in zip(tensors[_MATRICES], encodings, strict=True)
    )
    return Problem.of(inputs, variant)


def _scaled(tensors: Sequence[Tensor], scales: Sequence[float]) -> list[Tensor]:
    """Return the op's tensors, or their gradients, with each adapter's B times its scale."""
    scaled = list(tensors)
    for place, scale in zip(_FACTORS_B, scales, strict=True):
        if scale != 1:
            scaled[place] = scale * scaled[place]
    return scaled


@functools.cache
def _records(*numbers: float) -> tuple[Variant, list[Encoding | None]]:
    place = len(SWIGLU.numbers())
    variant = Variant.of(numbers[:place])
    encodings = []
    while place < len(numbers):
        start = place + 1
        place = start + int(numbers[place])
        encodings.append(Encoding.of(numbers[start:place]) if place > start else None)
    return variant, encodings


def _plus_bias(output: Tensor, indices: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """The second bias is linear in the routing weights, so one matmul adds it for any back end."""
    experts = len(bias)
    shares = output.new_zeros(len(output), experts + 1)  # the last column takes the empty slots
    shares = shares.scatter_add(1, indices.clamp(max=experts).long(), weights.to(output.dtype))
    return output.addmm(shares[:, :experts], bias.to(output.dtype))


@torch.library.custom_op("moe_train::experts", mutates_args=())
def _forward(
    tensors: list[Tensor], trained: Tensor | None, backend: str, numbers: list[float]
) -> tuple[Tensor, Tensor]:
    """The output [T, d], and H [T * K, 2n] in sorted order. `Problem.of` lists the tensors."""
    return _run_forward(_problem(tensors, numbers), backend)


def _run_forward(problem: Problem, backend: str) -> tuple[Tensor, Tensor]:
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
    numbers: list[float],
    frozen: bool,
) -> list[Tensor]:
    """The gradients of the first tensors and, unless they are frozen, of the matrices."""
    gate_up, down = saved[_MATRICES]
    into = None if frozen else Destination.like(gate_up, down, trained)
    return [*_run_saved(grad, saved, backend, numbers, into), *(into[:2] if into else ())]


def _run_saved(
    grad: Tensor, saved: list[Tensor], backend: str, numbers: list[float], into: Destination | None
) -> list[Tensor]:
    grads = _run_backward(_problem(saved[:-1], numbers), grad, saved, backend, into)
    return _scaled(grads, numbers[-2:])


def _run_backward(
    problem: Problem, grad: Tensor, saved: list[Tensor], backend: str, into: Destination | None
) -> list[Tensor]:
    """`saved` begins with the tensors that get gradients, and ends with H."""
    projected = saved[-1]
    with on_device_of(grad):
        grads = _resolve(backend, problem).backward(problem, grad.contiguous(), projected, into)
    # Copied unless they own their memory, since an op's results may not share any.
    return [
        own.to(like.dtype, copy=n > 1, memory_format=torch.contiguous_format)
        for n, (own, like) in enumerate(zip(grads, saved, strict=False))
    ]


def _resolve(backend: str, problem: Problem) -> ModuleType:
    hidden, weights, gate_up, down, *_ = problem
    if not weights.numel():
        backend = "torch"  # the others need not handle a problem with nothing in it
    elif backend == "auto":
        rank = max(gate_up.rank, down.rank)
        tokens, top_k = weights.shape
        encodings = encoding_of(gate_up.weight), encoding_of(down.weight)
        backend = choose_backend(
            hidden.device, hidden.dtype, down.shape, tokens, top_k, rank, problem.variant, encodings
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
    numbers: list[float],
    frozen: bool,
) -> list[Tensor]:
    learning = saved[: _MATRICES.start if frozen else _MATRICES.stop]
    return [tensor.new_empty(tensor.shape) for tensor in learning]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.trained, ctx.backend, ctx.numbers = inputs
    ctx.frozen = not any(matrix.requires_grad for matrix in tensors[_MATRICES])
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient the size of H


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    grads = _backward(grad, saved, ctx.trained, ctx.backend, ctx.numbers, ctx.frozen)
    return [*grads, *[None] * (len(saved) - 1 - len(grads))], None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


class _OnePass(torch.autograd.Function):
    """One call of the op. Of several `passes`, the first hands on the weights' whole gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        trained: Tensor | None,
        backend: str,
        numbers: list[float],
        passes: Passes | None,
        *tensors: Tensor,
    ) -> Tensor:
        ctx.trained, ctx.backend, ctx.numbers, ctx.passes = trained, backend, numbers, passes
        ctx.is_first = passes is None or not passes.calls  # its backward runs last
        if passes is not None:
            passes.calls += 1
        output: Tensor
        if _is_direct(tensors[0]):
            output, projected = _run_forward(_problem(tensors, numbers), backend)
        else:
            output, projected = _forward(list(tensors), trained, backend, numbers)
        ctx.save_for_backward(*tensors, projected)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, into = list(ctx.saved_tensors), None
        gate_up, down = saved[_MATRICES]
        learns = any(ctx.needs_input_grad[4:][_MATRICES])
        if learns and ctx.passes is None:
            into = Destination.like(gate_up, down, ctx.trained)
        elif learns:
            busy = saved[-2].diff() > 0
            into = ctx.passes.destination(gate_up, down, ctx.trained, busy, ctx.is_first)
        with torch.profiler.record_function("moe_train::experts_backward"):
            grads = _run_saved(grad, saved, ctx.backend, ctx.numbers, into)
        grads += into[:2] if into and ctx.is_first else ()
        return None, None, None, None, *grads, *[None] * (len(saved) - 1 - len(grads))


@torch.compiler.disable
def _run_borrowing(
    backend: str,
    variant: Variant,
    scales: Scales,
    matrices: Sequence[Weight],
    tensors: Sequence[Tensor],
) -> Any:
    return _Borrowing.apply(backend, variant, scales, matrices, *tensors)


class _Borrowing(torch.autograd.Function):
    """The op on matrices that are no tensors, which a `torch.library` op cannot take."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        variant: Variant,
        scales: Scales,
        matrices: Sequence[Weight],
        *tensors: Tensor,
    ) -> Tensor:
        ctx.backend = backend
        ctx.variant = variant
        ctx.scales = scales
        ctx.matrices = matrices
        with _borrowed_problem(_scaled(tensors, scales), matrices, variant) as problem:
            problem = problem._replace(has_backward=any(ctx.needs_input_grad))
            output, projected = _run_forward(problem, backend)
        ctx.save_for_backward(*tensors, projected)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        tensors = _scaled(saved[:-1], ctx.scales)
        with _borrowed_problem(tensors, ctx.matrices, ctx.variant) as problem:
            grads = _run_backward(problem, grad, saved, ctx.backend, None)
        return None, None, None, None, *_scaled(grads, ctx.scales), None, None


@contextmanager
def _borrowed_problem(
    tensors: Sequence[Tensor], matrices: Sequence[Weight], variant: Variant
) -> Iterator[Problem]:
    *leading, order, bounds = tensors
    busy = bounds.diff() > 0
    gate_up, down = (borrowed(matrix, busy, len(order)) for matrix in matrices)
    with gate_up as first, down as second:
        yield Problem.of([*leading, first, second, order, bounds], variant)

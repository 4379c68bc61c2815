"""The dense op: inputs times a frozen matrix, of which no wide copy is kept for backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import few_tokens, linear_native
from moe_train_kernels.affine import Affine
from moe_train_kernels.availability import TOLERANCES, check_on_first_use, noise
from moe_train_kernels.encoder import quantize
from moe_train_kernels.formats import Format
from moe_train_kernels.matrices import Matrix, Quantized, Weight, borrowed, decoded
from moe_train_kernels.precision import on_device_of, product_dtype
from moe_train_kernels.row_blocks import product_in_blocks, stored_blocks

_DECODED_AT_ONCE = {"cpu": 2**20, "cuda": 2**25}  # weights. On a CPU, they fit its cache


def frozen_linear(
    inputs: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    """Return inputs [..., in] times the transpose of a weight [out, in], which gets no gradient.

    Args:
        bias: [out].
        lora: A [r, in] and B [out, r]. The matrix counts as `weight + lora_scale * B @ A`.
    """
    _check_shapes(inputs, weight, bias, lora)
    rows = inputs.to(product_dtype(inputs)).reshape(-1, weight.shape[1])
    shape = *inputs.shape[:-1], weight.shape[0]
    output: Tensor
    if few := few_tokens.dense_back_end(rows, weight, bias, lora):
        with borrowed(weight) as matrix:
            output = few.linear(rows, Affine(matrix, bias, lora, lora_scale))
        return output.view(shape)
    if isinstance(weight, Tensor):
        output = _Held.apply(rows, weight, None)
    elif isinstance(weight, Quantized):
        output = _Held.apply(rows, weight.rows, weight.encoding)
    else:
        output = _run_borrowing(rows, weight)
    if bias is not None:
        output = output + bias.to(rows.dtype)
    if lora:
        a, b = (factor.to(rows.dtype) for factor in lora)
        output = output.addmm(rows @ a.T, b.T, alpha=lora_scale)
    return output.view(shape)


def _check_shapes(
    inputs: Tensor, weight: Weight, bias: Tensor | None, lora: tuple[Tensor, Tensor] | None
) -> None:
    shape = tuple(weight.shape)
    if len(shape) != 2 or inputs.shape[-1] != shape[1]:
        shapes = f"{list(inputs.shape)} and {list(shape)}"
        raise ValueError(f"expected shapes [..., in] and [out, in]; got {shapes}")
    outputs, width = shape
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"expected a bias [{outputs}]; got {list(bias.shape)}")
    if lora:
        a, b = lora
        if (a.shape, b.shape) != ((len(a), width), (outputs, len(a))):
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise ValueError(f"expected factors [r, {width}] and [{outputs}, r]; got {shapes}")


def product(rows: Tensor, matrix: Matrix, is_backward: bool) -> Tensor:
    """Return rows [T, in] times W', or in backward rows [T, out] times W, for W [out, in]."""
    is_ready = isinstance(matrix, Tensor) and matrix.dtype == rows.dtype
    if is_ready or torch.compiler.is_compiling():  # a compiler fuses the decoding itself
        whole = decoded(matrix, rows.dtype)
        return rows @ (whole if is_backward else whole.T)
    if linear_native.takes(rows, matrix):
        return linear_native.product(rows, matrix, is_backward)
    is_flipped = not isinstance(matrix, Tensor) and matrix.is_flipped
    rows_are_depth = is_backward != is_flipped
    width = matrix.shape[0 if is_flipped else 1]  # of a row in memory
    block_rows = max(1, _DECODED_AT_ONCE["cuda" if rows.is_cuda else "cpu"] // width)
    with on_device_of(rows):
        if isinstance(matrix, Quantized) and _takes_triton(rows, matrix.encoding.format):
            return _in_triton(rows, matrix, rows_are_depth, block_rows)
        return _in_torch(rows, matrix, rows_are_depth, block_rows)


def _in_torch(rows: Tensor, matrix: Matrix, rows_are_depth: bool, block_rows: int) -> Tensor:
    return product_in_blocks(rows, stored_blocks(matrix, rows.dtype, block_rows), rows_are_depth)


def _takes_triton(rows: Tensor, format: Format) -> bool:
    is_meant = rows.is_cuda and rows.dtype in TOLERANCES
    return is_meant and not _check_triton(rows.device, rows.dtype, format)


def _in_triton(rows: Tensor, matrix: Quantized, rows_are_depth: bool, block_rows: int) -> Tensor:
    from moe_train_kernels import linear_triton

    return linear_triton.product(rows, matrix, rows_are_depth, block_rows)


@functools.cache
def _check_triton(device: torch.device, dtype: torch.dtype, format: Format) -> str | None:
    """Return why the Triton kernels cannot be used on that format, if they cannot."""
    weights, few, many = noise(device, dtype, (256, 256), (3, 256), (70, 256))
    matrix = quantize(weights, format)

    def run(multiply: Callable[[Tensor, Quantized, bool, int], Tensor]) -> list[Tensor]:
        ways = False, True
        return [multiply(rows, matrix, way, len(weights)) for rows in (few, many) for way in ways]

    name = f"Triton matmul on {format.codes} codes"
    return check_on_first_use(name, lambda: run(_in_triton), lambda: run(_in_torch), device, dtype)


class _Held(torch.autograd.Function):
    """Saves the parameter itself, which a sharded engine frees and gathers again for backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, held: Tensor, encoding: Any) -> Tensor:
        ctx.save_for_backward(held)
        ctx.encoding = encoding
        return product(rows, Quantized(held, encoding) if encoding else held, is_backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (held,) = ctx.saved_tensors
        matrix = Quantized(held, ctx.encoding) if ctx.encoding else held
        return product(grad, matrix, is_backward=True), None, None


@torch.compiler.disable
def _run_borrowing(rows: Tensor, weight: Weight) -> Any:
    return _Borrowing.apply(rows, weight)


class _Borrowing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        with borrowed(weight) as matrix:
            return product(rows, matrix, is_backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with borrowed(ctx.weight) as matrix:
            return product(grad, matrix, is_backward=True), None

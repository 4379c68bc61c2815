"""The dense product in C++, for fp32 and bf16 on a CPU. It decodes the matrix as it reads it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from moe_train_kernels import native
from moe_train_kernels.matrices import Matrix, Quantized, Scattered
from moe_train_kernels.native.matrices import describe
from moe_train_kernels.precision import product_dtype

_MANY_ROWS = 256  # with fewer, the call costs more than the matmul saves
_TILE = 32  # the most rows and depth that a tile of bf16 reads at once


def takes(rows: Tensor, matrix: Matrix) -> bool:
    """Return whether `product` can multiply these."""
    if not native.serves(rows, dtypes=native.PRODUCT_DTYPES):
        return False
    if isinstance(matrix, Scattered):
        return 0 not in (*rows.shape, *matrix.shape)
    held = matrix.rows if isinstance(matrix, Quantized) else matrix
    return native.serves(held, dtypes=[held.dtype]) and 0 not in (*rows.shape, *matrix.shape)


def product(rows: Tensor, matrix: Matrix, is_backward: bool, out: Tensor | None = None) -> Tensor:
    """Return rows [T, in] times W', or in backward rows [T, out] times W, for W [out, in].

    Args:
        out: takes the result. It has the dtype of `rows`, and each of its rows is contiguous.
    """
    count, depth = rows.shape
    if out is None:
        out = rows.new_empty(count, matrix.shape[is_backward])
    is_bf16 = rows.dtype == torch.bfloat16
    if is_bf16:  # the further tile of columns keeps the rows from being a power of two apart
        rows = pad(rows, (0, -depth % _TILE + _TILE, 0, -count % _TILE))
    rows = _with_contiguous_rows(rows)
    sizes = is_bf16, is_backward, count, *matrix.shape
    weight = describe(matrix, rows.dtype)
    native.call("linear", *sizes, weight, rows[0], rows.stride(0), out[0], out.stride(0))
    return out


def suits_trained(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether `trained_linear` can take these, and is faster than BLAS."""
    if not native.serves(inputs, weight) or product_dtype(inputs) != torch.float32:
        return False
    is_many = inputs.shape[:-1].numel() >= _MANY_ROWS and weight.numel() > 0
    return is_many and inputs.shape[-1:] == weight.shape[1:]


def trained_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return fp32 inputs [..., in] times the transpose of an fp32 weight, with both gradients."""
    output: Tensor = _Linear.apply(inputs, weight)
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product_of_batch(inputs, weight, is_backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad_inputs = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_inputs = _product_of_batch(grad, weight, is_backward=True)
        if ctx.needs_input_grad[1]:
            grad_weight = weight.new_zeros(weight.shape)
            add_weight_gradient(grad_weight, _as_rows(grad), _as_rows(inputs))
        return grad_inputs, grad_weight


def _product_of_batch(batch: Tensor, weight: Tensor, is_backward: bool) -> Tensor:
    output = batch.new_empty(*batch.shape[:-1], weight.shape[is_backward])
    product(_as_rows(batch), weight, is_backward, out=_as_rows(output))
    return output


def _as_rows(batch: Tensor) -> Tensor:
    return batch.reshape(-1, batch.shape[-1])


def add_weight_gradient(total: Tensor, grad: Tensor, rows: Tensor) -> None:
    """Add the product of grad [T, out], transposed, and rows [T, in] to a contiguous fp32 total."""
    grad, rows = _with_contiguous_rows(grad), _with_contiguous_rows(rows)
    sizes = rows.dtype == torch.bfloat16, len(rows), *total.shape
    operands = grad[0], grad.stride(0), rows[0], rows.stride(0)
    native.call("add_weight_gradient", *sizes, *operands, total)


def _with_contiguous_rows(rows: Tensor) -> Tensor:
    return rows if rows.stride(1) == 1 else rows.clone(memory_format=torch.contiguous_format)

"""The dense product in C++, for fp32 and bf16 on a CPU. It decodes the matrix as it reads it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train_kernels import native
from moe_train_kernels.matrices import Matrix, Quantized, Scattered
from moe_train_kernels.native.matrices import describe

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
    if rows.stride(1) != 1:
        rows = rows.clone(memory_format=torch.contiguous_format)
    sizes = is_bf16, is_backward, count, *matrix.shape
    weight = describe(matrix, rows.dtype)
    native.call("linear", *sizes, weight, rows[0], rows.stride(0), out[0], out.stride(0))
    return out

"""The dense op in Triton, on a matrix in the held form."""

from collections.abc import Iterator

import torch
import triton
from torch import Tensor

from moe_train_kernels import few_tokens_triton
from moe_train_kernels.affine import Affine
from moe_train_kernels.matrices import Quantized
from moe_train_kernels.row_blocks import product_in_blocks
from moe_train_kernels.tile_formats import tile_format
from moe_train_kernels.triton_formats import decode_rows
from moe_train_kernels.triton_tilings import FEW_DENSE_TOKENS

_DECODED_TILE = {"BM": 32, "BN": 128, "num_warps": 4}


def product(rows: Tensor, matrix: Quantized, rows_are_depth: bool, block_rows: int) -> Tensor:
    """Return `rows` times the matrix as it is held, or else times its transpose.

    At most `block_rows` of the matrix's rows are in memory decoded.
    """
    if not 0 < len(rows) <= FEW_DENSE_TOKENS:
        blocks = _decoded_blocks(matrix, rows.dtype, block_rows)
        return product_in_blocks(rows, blocks, rows_are_depth)
    is_transposed = rows_are_depth != matrix.is_flipped
    return few_tokens_triton.linear(rows, Affine(matrix, is_transposed=is_transposed))


def _decoded_blocks(matrix: Quantized, dtype: torch.dtype, most_rows: int) -> Iterator[Tensor]:
    width = matrix.encoding.width
    size = triton.next_power_of_2(most_rows + 1) // 2
    for held in matrix.rows.view(torch.uint8).split(size):
        block = held.new_empty(len(held), width, dtype=dtype)
        grid = triton.cdiv(len(held), _DECODED_TILE["BM"]), triton.cdiv(width, _DECODED_TILE["BN"])
        format = tile_format(Quantized(held, matrix.encoding), rows_are_depth=False)
        decode_rows[grid](held, block, F=format, **_DECODED_TILE)
        yield block

"""Multiplies by a matrix that is decoded a block of rows at a time, where no kernel reads it."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from moe_train_kernels.matrices import Matrix, Quantized
from moe_train_kernels.precision import sum_dtype


def stored_blocks(matrix: Matrix, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
    """Yield the rows of a matrix as they lie in memory, at most `size` at a time, in that dtype."""
    if isinstance(matrix, Tensor):
        yield from (block.to(dtype) for block in matrix.split(size, -2))
    elif isinstance(matrix, Quantized):
        yield from (_decode(block, matrix, dtype) for block in matrix.rows.split(size, -2))
    else:
        (pieces,) = matrix.pieces
        for piece in pieces:
            for start in range(0, piece.shape[0], size):
                rows = slice(start, start + size)
                yield (
                    piece[rows].to(dtype)
                    if isinstance(piece, Tensor)
                    else piece.decode(dtype, rows)
                )


def _decode(rows: Tensor, matrix: Quantized, dtype: torch.dtype) -> Tensor:
    return matrix.encoding.unpack(rows).decode(dtype)


def product_in_blocks(
    inputs: Tensor,
    blocks: Iterable[Tensor],
    rows_are_depth: bool,
    multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> Tensor:
    """Return inputs [T, a] times the matrix that the blocks make up, or else its transpose.

    Args:
        rows_are_depth: the blocks have `a` rows in all. If not, they have `a` columns.
    """
    if not rows_are_depth:
        parts = [multiply(inputs, block.mT) for block in blocks]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    total = None
    start = 0
    for block in blocks:
        stop = start + block.shape[-2]
        part = multiply(inputs[:, start:stop], block)
        total = part if total is None else total.to(sum_dtype(inputs)).add_(part)
        start = stop
    assert total is not None
    return total.to(inputs.dtype)

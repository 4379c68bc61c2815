"""Works on the rows of a tensor that may be lazy, without ever holding more of it than is asked."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from moe_train.models.initial_weights import rows_at_once
from moe_train.records import LazyTensor
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Quantized


def read_whole(tensor: Tensor | LazyTensor) -> Tensor:
    return tensor.read(slice(None)) if isinstance(tensor, LazyTensor) else tensor


def read_rows(tensor: Tensor | LazyTensor, rows: slice) -> Tensor:
    return tensor.read(rows) if isinstance(tensor, LazyTensor) else tensor[rows]


def rows_at(tensor: Tensor | LazyTensor, numbers: Iterable[int]) -> Tensor:
    """Return the rows with those numbers."""
    return torch.cat([read_rows(tensor, slice(number, number + 1)) for number in numbers])


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """Yield runs of rows that cover a tensor of that shape, each small enough to read at once."""
    count = rows_at_once(shape)
    for first in range(0, shape[0], count):
        yield slice(first, min(first + count, shape[0]))


def row_blocks(tensor: Tensor | LazyTensor) -> Iterator[Tensor]:
    """Yield all rows, a bounded number at a time."""
    return (read_rows(tensor, rows) for rows in row_slices(tensor.shape))


def common_pieces(*tensors: Tensor | LazyTensor) -> Iterator[list[Tensor]]:
    """Yield the same few rows of each tensor, in fp32. What the first one lacks is left out."""
    shape = tuple(tensors[0].shape)
    if not shape:
        yield [read_whole(tensor).float() for tensor in tensors]
        return
    columns = slice(None), *map(slice, shape[1:])
    for rows in row_slices(shape):
        yield [read_rows(tensor, rows)[columns].float() for tensor in tensors]


def copy_rows(tensor: Tensor | LazyTensor, into: Tensor) -> None:
    """Copy a tensor into another of its shape, a bounded number of rows at a time."""
    if isinstance(tensor, Tensor) or not tensor.shape:
        into.copy_(read_whole(tensor))
        return
    for rows in row_slices(tensor.shape):
        into[rows] = tensor.read(rows)


def map_rows(
    function: Callable[[Tensor], Tensor], tensor: Tensor | LazyTensor
) -> Tensor | LazyTensor:
    """Apply a function that keeps the shape and works on any run of rows, lazily if it can."""
    if isinstance(tensor, Tensor) or not tensor.shape:
        return function(read_whole(tensor))
    return LazyTensor(tensor.shape, lambda rows: function(tensor.read(rows)))


def decoded_lazily(held: Tensor | LazyTensor, encoding: Encoding) -> LazyTensor:
    """Return, in fp32, the weight that held rows stand for."""
    shape = encoding.full_shape(held.shape)

    def read(rows: slice) -> Tensor:
        if encoding.is_flipped and len(shape) == 2:  # each of its rows is in all the held ones
            return Quantized(read_whole(held), encoding).decode(torch.float32)[rows].contiguous()
        return Quantized(read_rows(held, rows), encoding).decode(torch.float32).contiguous()

    return LazyTensor(shape, read)


def in_dtype(tensor: Tensor | LazyTensor, dtype: torch.dtype) -> Tensor | LazyTensor:
    return map_rows(lambda rows: rows.to(dtype), tensor)


def are_equal(first: Tensor | LazyTensor, second: Tensor | LazyTensor) -> bool:
    """Return whether two tensors have the same shape and values, whatever their dtypes."""
    if tuple(first.shape) != tuple(second.shape):
        return False
    pairs = zip(row_blocks(first), row_blocks(second), strict=True)
    return all(bool((one == other).all()) for one, other in pairs)


def is_finite(tensor: Tensor) -> bool:
    """Return whether all its values are, by its extremes: a mask of them all would take longer."""
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())


def mean_row(tensor: Tensor | LazyTensor) -> Tensor:
    """Return the mean row in fp64, so that every rank rounds it to the same values."""
    sums = [block.sum(0, dtype=torch.float64) for block in row_blocks(tensor)]
    return torch.stack(sums).sum(0) / tensor.shape[0]


def with_new_rows(tensor: Tensor | LazyTensor, length: int, new_row: Tensor) -> LazyTensor:
    """Return the tensor with copies of a row after its own, up to that length."""
    known = tensor.shape[0]

    def read(rows: slice) -> Tensor:
        start, stop, _ = rows.indices(length)
        new_rows = new_row.expand(max(0, stop - max(start, known)), *new_row.shape)
        if start >= known:
            return new_rows
        return torch.cat([read_rows(tensor, slice(start, min(stop, known))), new_rows])

    return LazyTensor((length, *tensor.shape[1:]), read)

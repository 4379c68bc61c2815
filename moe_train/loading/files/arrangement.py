"""Finds a model's weight in its files as it lies there, so that it can be used without converting.

Most conversions only stack experts, put a gate's rows above the up projection's, or transpose. The
ops can do all of that as they read.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate, Transpose

from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.lazy_tensors import operations_of
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.records import LazyTensor
from moe_train_kernels.formats import Encoded, Encoding
from moe_train_kernels.matrices import Piece, Scattered


class Arrangement(NamedTuple):
    """Says which stored tensors make a matrix or a stack, and how.

    Attributes:
        shape: of the model's weight.
        keys: for each expert, those of the matrices whose rows together are its own. There is only
            one such entry unless it `is_by_expert`.
        is_transposed: those rows are the columns of the model's weight.
    """

    weights: WeightFiles
    shape: tuple[int, ...]
    keys: Sequence[tuple[str, ...]]
    is_by_expert: bool
    is_transposed: bool

    def encoding(self) -> Encoding | None:
        """Return the encoding that all of its pieces have, if they do."""
        pieces = [self.weights.packed.get(key) for key in chain(*self.keys)]
        kinds = {piece and (piece.format, piece.is_flipped) for piece in pieces}
        first = pieces[0]
        if first is None or len(kinds) > 1 or (first.is_flipped and len(self.keys[0]) > 1):
            return None
        return Encoding(first.format, first.size[-1], first.is_flipped != self.is_transposed)

    def held(self, encoding: Encoding) -> LazyTensor:
        """Return its held rows, for which bytes are only copied."""
        shape = encoding.held_shape(self.shape)
        packed = self.weights.packed
        heights = [packed[key].size[-2] for key in self.keys[0]]

        def read(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(shape[0])
            held = torch.zeros(stop - start, *shape[1:], dtype=encoding.format.dtype, device="cpu")
            if self.is_by_expert:
                for keys, expert in zip(self.keys[rows], held, strict=True):
                    for key, into in zip(keys, expert.split(heights), strict=True):
                        packed[key].read().pack(into)
            elif len(shape) == 3:
                for key, into in zip(self.keys[0], held.split(heights, 1), strict=True):
                    packed[key].read(rows).pack(into)
            else:
                top = 0
                for key, height in zip(self.keys[0], heights, strict=True):
                    low, high = max(start, top), min(stop, top + height)
                    if low < high:
                        into = held[low - start : high - start]
                        packed[key].read(slice(low - top, high - top)).pack(into)
                    top += height
            return held

        return LazyTensor(shape, read)

    def mapped(self) -> Tensor | Scattered | None:
        """Return it as views of the files, unless its pieces differ in kind."""
        encoding = self.encoding()
        if encoding is None and not self._is_plain():
            return None
        parts = self.weights.packed if encoding else self.weights.headers
        pieces = [tuple(parts[key].map() for key in keys) for keys in self.keys]
        first, *others = pieces[0]
        if isinstance(first, Tensor) and not (others or self.is_by_expert or self.is_transposed):
            return first
        is_stack = len(self.shape) == 3
        if is_stack and not self.is_by_expert:
            pieces = list(zip(*map(_experts_of, pieces[0]), strict=True))
        is_flipped = encoding.is_flipped if encoding else self.is_transposed
        return Scattered(pieces, is_flipped, is_stack)

    def _is_plain(self) -> bool:
        keys = list(chain(*self.keys))
        dtypes = {self.weights.stored[key].dtype for key in keys}
        return len(dtypes) == 1 and not any(map(self.weights.is_quantized, keys))


def arrangement_of(weights: WeightFiles, conversions: Conversions, name: str) -> Arrangement | None:
    """Return how a weight lies in its files, or None if it must be converted or does not fit."""
    shape = conversions.shape_of(name) if conversions.keys_of(name) else ()
    if len(shape) not in (2, 3):
        return None
    conversion = conversions.conversion_of(name)
    is_by_expert = conversion.is_stacked
    operations = operations_of(weights, conversions, name)[is_by_expert:]
    is_transposed = len(operations) == 1 and _transposes(operations[0], len(shape))
    is_joined = len(operations) == 1 and _joins_rows(operations[0], len(shape))
    columns = conversion.keys_by_pattern()
    if (operations and not (is_transposed or is_joined)) or (len(columns) > 1 and not is_joined):
        return None
    if {len(column) for column in columns} != {shape[0] if is_by_expert else 1}:
        return None
    needed = [*shape[:-2], shape[-1], shape[-2]] if is_transposed else list(shape)
    if not _make_up(weights, columns, needed[is_by_expert:]):
        return None
    keys = list(zip(*columns, strict=True))
    return Arrangement(weights, shape, keys, is_by_expert, is_transposed)


def _transposes(operation: Any, ndim: int) -> bool:
    if type(operation) is not Transpose or operation.check_dims:
        return False
    return {operation.dim0 % ndim, operation.dim1 % ndim} == {ndim - 2, ndim - 1}


def _joins_rows(operation: Any, ndim: int) -> bool:
    return type(operation) is Concatenate and operation.dim % ndim == ndim - 2


def _make_up(weights: WeightFiles, columns: list[list[str]], needed: list[int]) -> bool:
    """Return whether each column has one shape, and those shapes' rows make up the needed one."""
    height = 0
    for first, *others in columns:
        shape = weights.stored[first].shape
        is_uniform = all(weights.stored[key].shape == shape for key in others)
        if not (is_uniform and 2 <= len(shape) == len(needed)):
            return False
        if (shape[:-2], shape[-1]) != (needed[:-2], needed[-1]):
            return False
        height += shape[-2]
    return height == needed[-2]


def _experts_of(stack: Piece) -> Sequence[Piece]:
    if isinstance(stack, Tensor):
        return stack.unbind()

    def part_of(part: Tensor | None, expert: int) -> Tensor | None:
        return None if part is None else part[expert]

    return [
        Encoded(
            stack.format,
            stack.codes[expert],
            stack.scales[expert],
            part_of(stack.zeros, expert),
            part_of(stack.global_scale, expert),
            stack.rows_per_scale,
        )
        for expert in range(len(stack.codes))
    ]

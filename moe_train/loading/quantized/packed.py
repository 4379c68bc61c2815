"""A quantised weight as a model's files have it: several tensors, which stand for one."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train.checkpoint.tensor_files import ALL, StoredTensor
from moe_train_kernels.formats import Encoded, Format

WORD_BITS = 32


class Packed(NamedTuple):
    """Says where the parts of a matrix, or of a stack of them, lie.

    Attributes:
        size: [..., rows, weights in a row], as the codes run.
        scales: one for each block of `rows_per_scale` rows and `format.group` columns, or a single
            one for a whole stack.
        zeros: shaped as the scales, or if they are in I32, with several rows in each word.
        is_flipped: the rows are the columns of the tensor that unquantised files have.
        has_spare_bits: the codes may use only a part of the format's range.
        extras: the keys of other tensors that come with it, such as its activations' scales.
    """

    format: Format
    size: list[int]
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None = None
    global_scale: StoredTensor | None = None
    rows_per_scale: int = 1
    is_flipped: bool = False
    has_spare_bits: bool = False
    extras: Sequence[str] = ()

    @property
    def shape(self) -> list[int]:
        """That of the tensor that unquantised files have."""
        *stack, height, width = self.size
        return [*stack, width, height] if self.is_flipped else self.size

    @property
    def keys(self) -> list[str]:
        """Those of all the stored tensors that it stands for."""
        parts = self.codes, self.scales, self.zeros, self.global_scale
        return [*(part.key for part in parts if part), *self.extras]

    @property
    def grid(self) -> list[int]:
        """The shape of the scales, with one for each block."""
        *stack, height, width = self.size
        return [*stack, math.ceil(height / self.rows_per_scale), self.format.groups(width)]

    def map(self) -> Encoded:
        """Return it as views of the files. Only zero points that are packed are read."""
        return self._encoded(self._code_bytes().map(), StoredTensor.map)

    def read(self, rows: slice = ALL) -> Encoded:
        """Return a copy of it, of some experts of a stack, or of some rows of a matrix."""
        codes = self._code_bytes().read(rows)
        if len(self.size) > 2:
            return self._encoded(codes, lambda part: part.read(rows if part.numel > 1 else ALL))
        whole = self._encoded(codes, StoredTensor.read)
        if len(codes) == self.size[0]:
            return whole
        blocks = torch.arange(self.size[0], device="cpu")[rows] // self.rows_per_scale
        zeros = None if whole.zeros is None else whole.zeros[blocks]
        return whole._replace(scales=whole.scales[blocks], zeros=zeros, rows_per_scale=1)

    def decode(self, dtype: torch.dtype, rows: slice = ALL) -> Tensor:
        """Return the tensor that unquantised files have, or a run of its first dimension."""
        weights = self.read(rows).decode(dtype)
        return weights.mT.contiguous() if self.is_flipped else weights

    def as_stored(self, encoded: Encoded) -> dict[str, Tensor]:
        """Return the stored tensors, by key, that would make `read` give those parts.

        The global scale is left out, and so is a single scale for a whole stack.
        """
        parts = [(self.codes, encoded.codes)]
        if self.scales.numel == math.prod(self.grid):
            parts.append((self.scales, encoded.scales))
        if self.zeros and encoded.zeros is not None:
            is_packed = self.zeros.dtype == "I32"
            zeros = _words_of(encoded.zeros, self._bits) if is_packed else encoded.zeros
            parts.append((self.zeros, zeros))
        return {
            stored.key: tensor.flatten().contiguous().view(stored.torch_dtype).view(stored.shape)
            for stored, tensor in parts
        }

    @property
    def _bits(self) -> int:
        return 8 // self.format.per_byte

    def _code_bytes(self) -> StoredTensor:
        *others, width = self.size
        return self.codes.viewed([*others, width // self.format.per_byte], "U8")

    def _encoded(self, codes: Tensor, take: Callable[[StoredTensor], Tensor]) -> Encoded:
        """Return the codes with their other parts, which `take` reads or maps."""
        grid = self.grid
        single = [1] * len(grid)

        def spread(part: StoredTensor, shape: list[int], dtype: str | None = None) -> Tensor:
            tensor = take(part.viewed(single if part.numel == 1 else shape, dtype))
            return tensor.expand(*codes.shape[:-2], -1, -1) if len(grid) > 2 else tensor

        scales = spread(self.scales, grid, "U8" if self.format.scales == "e8m0" else None)
        zeros = global_scale = None
        if self.zeros and self.zeros.dtype == "I32":
            zeros = _rows_of(spread(self.zeros, self.zeros.shape), self._bits)[..., : grid[-2], :]
        elif self.zeros:
            zeros = spread(self.zeros, grid)
        if self.global_scale:
            global_scale = spread(self.global_scale, [*grid[:-2], 1, 1])
        return Encoded(self.format, codes, scales, zeros, global_scale, self.rows_per_scale)


class Foreign(NamedTuple):
    """A quantised weight that no `Format` describes, so that its own library must decode it."""

    shape: list[int]
    keys: list[str]  # of the stored tensors that it stands for, with its codes first
    decode: Callable[[], Tensor]


def _rows_of(words: Tensor, bits: int) -> Tensor:
    """Return the signed numbers that words hold, each word for several rows of a column."""
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device="cpu")[:, None]
    unsigned = (words[..., None, :] >> shifts) & (2**bits - 1)
    return (unsigned - 2 ** (bits - 1)).to(torch.int8).flatten(-3, -2)


def _words_of(rows: Tensor, bits: int) -> Tensor:
    """Return the words for which `_rows_of` gives those rows."""
    shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=rows.device)[:, None]
    unsigned = pad(rows.int() + 2 ** (bits - 1), (0, 0, 0, -rows.shape[-2] % len(shifts)))
    return (unsigned.unflatten(-2, (-1, len(shifts))) << shifts).sum(-2, dtype=torch.int32)

"""Megatron's `.idx`, which describes the `.bin` of the same name.

After its header come each sequence's length (int32) and byte position (int64), and then the number
of each document's first sequence (int64), all little-endian.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moe_train.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document entries
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_BLOCK = 2**16


class MegatronIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            head = file.read(_HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise self._refusal("does not begin as a Megatron index does")
        _, version, code, self._sequences, self._entries = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            raise self._refusal(f"has version {version} and dtype {code}, not 1 and an integer's")
        self.dtype = np.dtype(_DTYPES[code])
        self._positions = _HEADER.size + 4 * self._sequences
        self._documents = self._positions + 8 * self._sequences
        if (size := path.stat().st_size) != (stated := self._documents + 8 * self._entries):
            raise self._refusal(
                f"has {size:,} bytes, but its header calls for {stated:,}: it is truncated, "
                "multimodal or not Megatron's"
            )

    def document_starts(self, tokens: int) -> Iterator[NDArray[np.int64]]:
        """Yield them in ascending blocks, if the sequences fill a `.bin` of so many tokens."""
        self._check_sequences(tokens)
        previous = 0
        for first in range(0, self._entries, _BLOCK):
            numbers = self._block(self._documents, "<i8", first, self._entries)
            if (np.diff(numbers, prepend=previous) < 0).any() or numbers[-1] > self._sequences:
                raise self._refusal("is damaged: its documents are out of order")
            previous = numbers[-1]
            # Mapped anew for each block, or all of it would stay resident.
            positions = np.memmap(self.path, "<i8", "r", self._positions, self._sequences)
            yield positions[numbers[numbers < self._sequences]] // self.dtype.itemsize

    def _check_sequences(self, tokens: int) -> None:
        total = 0
        for first in range(0, self._sequences, _BLOCK):
            lengths = self._block(_HEADER.size, "<i4", first, self._sequences)
            positions = self._block(self._positions, "<i8", first, self._sequences)
            ends = total + lengths.cumsum(dtype=np.int64)
            if (lengths < 0).any() or (positions != (ends - lengths) * self.dtype.itemsize).any():
                raise self._refusal("is damaged: its sequences do not follow one another")
            total = int(ends[-1])
        if total != tokens:
            raise UserError(
                f"{self.path} lists {total:,} tokens, but its .bin has {tokens:,}; one of the two "
                "is truncated or of another corpus, so copy them again"
            )

    def _block(self, offset: int, dtype: str, first: int, count: int) -> NDArray[np.int64]:
        offset += first * np.dtype(dtype).itemsize
        return np.fromfile(self.path, dtype, min(_BLOCK, count - first), offset=offset)

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"{self.path} {fault}; write it again, or move it away and set data.token_dtype to "
            "read the .bin alone"
        )

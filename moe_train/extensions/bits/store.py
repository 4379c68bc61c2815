"""A store whose `NAME.tokens` holds the documents' bytes as they are. A row unpacks its own."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moe_train.data.store import Piece, Store, StoreInfo
from moe_train.data.store_hash import hash_of, read_blocks
from moe_train.data.writer import NAME, OFFSET, Bounds, Writing
from moe_train.extensions.bits.codec import BYTE, END, RAW, in_view, to_bits
from moe_train.records import IGNORE

_PIECE_BYTES = 2**20


class BitStore(Store):
    """A row has the raw view of as many whole bytes of one document as fit."""

    def __init__(self, folder: Path, info: StoreInfo) -> None:
        super().__init__(folder, info)
        self.data = np.memmap(folder / f"{info.name}.tokens", np.uint8, "r", shape=info.bytes)
        self._firsts: dict[int, NDArray[np.int64]] = {}

    def row_count(self, seq_len: int) -> int:
        return int(self._first_rows(seq_len)[-1])

    def row(self, number: int, seq_len: int) -> list[Piece]:
        firsts = self._first_rows(seq_len)
        size = (seq_len - 1) // BYTE
        if number >= firsts[-1]:
            return []
        document = firsts.searchsorted(number, side="right") - 1
        start = self.offsets[document] + (number - firsts[document]) * size
        stop = min(start + size, self.offsets[document + 1])
        ids = in_view(to_bits(self.data[start:stop]), RAW)
        return [Piece(ids, np.append(ids[1:], IGNORE))]

    def _first_rows(self, seq_len: int) -> NDArray[np.int64]:
        if seq_len not in self._firsts:
            rows = -(-np.diff(self.offsets) // ((seq_len - 1) // BYTE))
            self._firsts[seq_len] = np.append(0, rows.cumsum())
        return self._firsts[seq_len]


def write_bit_store(folder: Path, bounds: Bounds, writing: Writing) -> StoreInfo:
    documents = 0
    with (
        (folder / f"{NAME}.tokens").open("wb") as file,
        (folder / f"{NAME}.offsets").open("wb") as offsets,
    ):
        for start, size in bounds:
            offsets.write(OFFSET.pack(file.tell()))
            documents += 1
            for done in range(0, size, _PIECE_BYTES):
                data = writing.spool.read(start + done, min(_PIECE_BYTES, size - done))
                writing.advance(file.write(data))
        offsets.write(OFFSET.pack(total := file.tell()))
    return StoreInfo(NAME, "u1", documents, BYTE * total, total, END, store_hash(folder / NAME))


def store_hash(stem: Path) -> str:
    return hash_of(read_blocks(stem, "offsets", "tokens"))

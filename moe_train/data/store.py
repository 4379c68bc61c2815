"""A memory-mapped stream of tokenised documents.

`NAME.tokens` holds each document as its start token, if it has one, and then its text's tokens.
`NAME.offsets` holds where each document begins, and last the total, as little-endian int64.
"""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_OPENING_TOKENS = 9


class StoreInfo(NamedTuple):
    name: str
    dtype: str
    documents: int
    tokens: int
    bytes: int  # of the text, as UTF-8
    end_id: int
    sha256: str  # of the tokens and offsets
    labels: int | None = None  # only for a `ChatStore`


class Piece(NamedTuple):
    """Tokens of one document, and what each should predict."""

    ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    values: NDArray[np.float32] | None = None  # [tokens, columns], of a table


class Store:
    """Rows by number, whatever they are made of."""

    has_chats = False

    def __init__(self, folder: Path, info: StoreInfo) -> None:
        self.info = info
        self._stem = folder / info.name

    def file(self, suffix: str) -> Path:
        return Path(f"{self._stem}.{suffix}")

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return np.memmap(self.file("offsets"), "<i8", "r", shape=self.info.documents + 1)

    def row_count(self, seq_len: int) -> int:
        raise NotImplementedError

    def row(self, number: int, seq_len: int) -> list[Piece]:
        """Return a row's pieces. Past the end it has no token."""
        raise NotImplementedError

    def scored_bytes(self, seq_len: int) -> float:
        return self.info.bytes

    def opening(self, seq_len: int) -> list[int]:
        """Return a prompt for a sample."""
        tokens: list[int] = self.row(0, seq_len)[0].ids[: 1 + _OPENING_TOKENS].tolist()
        return tokens


class TokenStore(Store):
    def __init__(self, folder: Path, info: StoreInfo) -> None:
        super().__init__(folder, info)
        self.tokens = np.memmap(folder / f"{info.name}.tokens", info.dtype, "r", shape=info.tokens)

    def row_count(self, seq_len: int) -> int:
        return -(-self.info.tokens // seq_len)

    def row(self, number: int, seq_len: int) -> list[Piece]:
        """Return the tokens from `number * seq_len` on. Past the end the row is empty.

        A token's target is the next token of its own document, or the end token. So every token
        is scored exactly once, and no target comes from a neighbour.
        """
        first = number * seq_len
        tokens = np.array(self.tokens[first : first + seq_len + 1], np.int64)
        ids = tokens[:seq_len]
        targets = np.append(tokens[1:], 0)[: len(tokens[:seq_len])]
        low, high = self.offsets.searchsorted([first, first + len(ids)], side="right")
        ends = self.offsets[low:high] - first
        targets[ends - 1] = self.info.end_id
        return list(map(Piece, np.split(ids, ends), np.split(targets, ends)))


def write_numbers(path: Path, numbers: ArrayLike) -> None:
    """Write them as little-endian int64."""
    path.write_bytes(np.asarray(numbers, "<i8").tobytes())

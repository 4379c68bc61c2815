"""A memory-mapped stream of tokenised documents.

`NAME.tokens` holds each document as its start token, if it has one, and then its text's tokens.
`NAME.offsets` holds where each document begins, and last the total, as little-endian int64.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig
from moe_train.data.spool import Spans, Spool
from moe_train.data.tokenizer import (
    SPELT_OUT,
    boundary_ids,
    encode,
    special_spellings,
    start_ids,
    token_dtype,
)

_BATCH_CHARS = 2**20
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
    values: NDArray[np.float32] | None = None  # [tokens, columns], for events


class Store:
    """Rows by number, whatever they are made of."""

    def __init__(self, folder: Path, info: StoreInfo) -> None:
        self.info, self._folder = info, folder

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        path = self._folder / f"{self.info.name}.offsets"
        return np.memmap(path, "<i8", "r", shape=self.info.documents + 1)

    def row_count(self, seq_len: int) -> int:
        raise NotImplementedError

    def row(self, number: int, seq_len: int) -> list[Piece]:
        """Past the end it has no token."""
        raise NotImplementedError

    def scored_bytes(self, seq_len: int) -> float:
        return self.info.bytes

    def opening(self, seq_len: int) -> list[int]:
        """A prompt for a sample."""
        tokens: list[int] = self.row(0, seq_len)[0].ids[: 1 + _OPENING_TOKENS].tolist()
        return tokens


class TokenStore(Store):
    def __init__(self, folder: Path, info: StoreInfo) -> None:
        super().__init__(folder, info)
        self.tokens = np.memmap(folder / f"{info.name}.tokens", info.dtype, "r", shape=info.tokens)

    def row_count(self, seq_len: int) -> int:
        return -(-self.info.tokens // seq_len)

    def row(self, number: int, seq_len: int) -> list[Piece]:
        """Row n is the tokens from n * seq_len on. Past the end it is empty.

        A token's target is the next token of its own document, or the end token. So every token
        is scored exactly once, and no target comes from a neighbour.
        """
        first = number * seq_len
        tokens = np.array(self.tokens[first : first + seq_len + 1], np.int64)
        ids, targets = tokens[:seq_len], np.append(tokens[1:], 0)[: len(tokens[:seq_len])]
        low, high = self.offsets.searchsorted([first, first + len(ids)], side="right")
        ends = self.offsets[low:high] - first
        targets[ends - 1] = self.info.end_id
        return list(map(Piece, np.split(ids, ends), np.split(targets, ends)))


def write_numbers(path: Path, numbers: ArrayLike) -> bytes:
    """As little-endian int64. Returns the bytes, for the store's hash."""
    path.write_bytes(data := np.asarray(numbers, "<i8").tobytes())
    return data


class Writing(NamedTuple):
    """What the writer of any store works with."""

    spool: Spool
    tokenizer: PreTrainedTokenizerBase
    data: DataConfig
    remarks: Counter[str]  # each follows its count in a warning
    advance: Callable[[int], None]  # hears of the bytes done

    def texts(self, bounds: Iterable[tuple[int, int]]) -> Iterator[tuple["_Cut", list[int]]]:
        """The tokens of text documents, a piece at a time: with a start, and without an end."""
        keep, special = self.data.keep_special_tokens, special_spellings(self.tokenizer)
        start, end_id, counted = start_ids(self.tokenizer), boundary_ids(self.tokenizer)[1], False
        for cuts in _batches(self.spool, bounds):
            texts = [cut.text for cut in cuts]
            for cut, ids in zip(cuts, encode(self.tokenizer, texts, keep), strict=True):
                counted = counted and not cut.first
                if not (keep or counted) and special.search(cut.text):
                    self.remarks[f"document(s) {SPELT_OUT}"] += (counted := True)
                if keep and cut.last and len(ids) > 1 and ids[-1] == end_id:
                    ids = ids[:-1]
                has_start = keep and ids[:1] == start
                yield cut, start + ids if cut.first and not has_start else ids


def write_store(folder: Path, name: str, spans: Spans, writing: Writing) -> StoreInfo:
    """Tokenise the spans, in their order."""
    dtype, end_id = token_dtype(writing.tokenizer), boundary_ids(writing.tokenizer)[1]
    offsets, total, digest = array("q"), 0, hashlib.sha256()
    with (folder / f"{name}.tokens").open("wb") as file:
        for cut, ids in writing.texts(zip(spans["start"], spans["size"], strict=True)):
            if cut.first:
                offsets.append(total)
            digest.update(data := np.array(ids, dtype).tobytes())
            file.write(data)
            total += len(ids)
            writing.advance(len(cut.text.encode()))
    offsets.append(total)
    digest.update(write_numbers(folder / f"{name}.offsets", offsets))
    size = int(spans["size"].sum())
    return StoreInfo(name, dtype, len(spans), total, size, end_id, digest.hexdigest())


class _Cut(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool


def _batches(spool: Spool, bounds: Iterable[tuple[int, int]]) -> Iterator[list[_Cut]]:
    cuts: list[_Cut] = []
    chars = 0
    for start, size in bounds:
        pieces = pairwise(chain(spool.pieces(int(start), int(size)), [""]))
        for number, (piece, following) in enumerate(pieces):
            cuts.append(_Cut(piece, number == 0, not following))
            if (chars := chars + len(piece)) >= _BATCH_CHARS:
                yield cuts
                cuts, chars = [], 0
    if cuts:
        yield cuts

"""A memory-mapped stream of tokenised documents.

`NAME.tokens` holds each document as its start token and then its text's tokens. `NAME.offsets`
holds where each document begins, and last the total, as little-endian int64.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.data.spool import Spans, Spool
from moe_train.data.tokenizer import boundary_ids, encode, vocabulary_size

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
        self.info = info
        path = folder / f"{info.name}.offsets"
        self.offsets = np.memmap(path, "<i8", "r", shape=info.documents + 1)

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


def token_dtype(tokenizer: PreTrainedTokenizerBase) -> str:
    return "<u2" if vocabulary_size(tokenizer) <= 2**16 else "<u4"


def write_numbers(path: Path, numbers: ArrayLike) -> bytes:
    """As little-endian int64. Returns the bytes, for the store's hash."""
    path.write_bytes(data := np.asarray(numbers, "<i8").tobytes())
    return data


def write_store(
    folder: Path,
    name: str,
    spool: Spool,
    spans: Spans,
    tokenizer: PreTrainedTokenizerBase,
    advance: Callable[[int], None],
) -> StoreInfo:
    """Tokenise the spans, in their order. `advance` hears of the bytes done."""
    start_id, end_id = boundary_ids(tokenizer)
    dtype = token_dtype(tokenizer)
    offsets, total, digest = array("q"), 0, hashlib.sha256()
    with (folder / f"{name}.tokens").open("wb") as file:
        for firsts, texts in _batches(spool, spans):
            tokens: list[int] = []
            for first, ids in zip(firsts, encode(tokenizer, texts), strict=True):
                if first:
                    offsets.append(total + len(tokens))
                    tokens.append(start_id)
                tokens += ids
            data = np.array(tokens, dtype).tobytes()
            file.write(data)
            digest.update(data)
            total += len(tokens)
            advance(sum(len(text.encode()) for text in texts))
    offsets.append(total)
    digest.update(write_numbers(folder / f"{name}.offsets", offsets))
    size = int(spans["size"].sum())
    return StoreInfo(name, dtype, len(spans), total, size, end_id, digest.hexdigest())


def _batches(spool: Spool, spans: Spans) -> Iterator[tuple[list[bool], list[str]]]:
    """Pieces of text, and for each whether it begins a document."""
    firsts: list[bool] = []
    texts: list[str] = []
    chars = 0
    for start, size in zip(spans["start"], spans["size"], strict=True):
        for number, piece in enumerate(spool.pieces(int(start), int(size))):
            firsts.append(number == 0)
            texts.append(piece)
            chars += len(piece)
            if chars >= _BATCH_CHARS:
                yield firsts, texts
                firsts, texts, chars = [], [], 0
    if texts:
        yield firsts, texts

"""A store whose tokens stay in the user's files."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.data.cache import remembered
from moe_train.data.store import Piece, Store, StoreInfo
from moe_train.data.tokenised.shard import TokenShard
from moe_train.data.tokenizer import token_dtype, tokenizer_fingerprint

_DECODED_TOKENS = 2**16


class Stretch(NamedTuple):
    """Some of the tokens that a shard serves."""

    shard: TokenShard
    first: int
    stop: int

    def inner_offsets(self) -> NDArray[np.int64]:
        """Return where its second and later documents begin, in the shard."""
        offsets = self.shard.offsets()
        return offsets[slice(*offsets.searchsorted([self.first + 1, self.stop]))]

    def documents(self) -> int:
        is_all = (self.first, self.stop) == (0, self.shard.tokens)
        return self.shard.documents if is_all else len(self.inner_offsets()) + 1


class ShardStore(Store):
    """Its rows are those of a `TokenStore` with the same documents."""

    def __init__(self, stretches: list[Stretch], tokenizer: PreTrainedTokenizerBase) -> None:
        self._stretches = stretches
        self._tokenizer = tokenizer
        self._firsts = [0, *accumulate(stop - first for _, first, stop in stretches)]
        vocabulary = stretches[0].shard.vocabulary
        content = [[shard.checksum, first, stop] for shard, first, stop in stretches]
        served = json.dumps([content, vocabulary.boundaries, vocabulary.opening])
        self.info = StoreInfo(
            name="",
            dtype=token_dtype(tokenizer),
            documents=sum(stretch.documents() for stretch in stretches),
            tokens=self._firsts[-1],
            bytes=0,  # only decoding tells, so `scored_bytes` does that when it is asked
            end_id=vocabulary.boundaries[1],
            sha256=hashlib.sha256(served.encode()).hexdigest(),
        )

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Return the offsets, for statistics. They are in memory, so training does without."""
        starts = [
            np.append(0, stretch.inner_offsets() - stretch.first) + first
            for stretch, first in zip(self._stretches, self._firsts, strict=False)
        ]
        return np.concatenate([*starts, [self.info.tokens]])

    def row_count(self, seq_len: int) -> int:
        return -(-self.info.tokens // seq_len)

    def row(self, number: int, seq_len: int) -> list[Piece]:
        return list(self._pieces(number * seq_len, min((number + 1) * seq_len, self.info.tokens)))

    def _pieces(self, first: int, stop: int) -> Iterator[Piece]:
        while first < stop:
            number = bisect_right(self._firsts, first) - 1
            stretch = self._stretches[number]
            end = min(stop, self._firsts[number + 1])
            shift = stretch.first - self._firsts[number]
            yield from stretch.shard.pieces(first + shift, end + shift)
            first = end

    def scored_bytes(self, seq_len: int) -> float:
        return self._text_bytes

    @cached_property
    def _text_bytes(self) -> int:
        key = ["text bytes", self.info.sha256, tokenizer_fingerprint(self._tokenizer)]
        return remembered(key, lambda: sum(len(text.encode()) for text in self._texts()))

    def _texts(self) -> Iterator[str]:
        for number in range(self.row_count(_DECODED_TOKENS)):
            for piece in self.row(number, _DECODED_TOKENS):
                yield self._tokenizer.decode(
                    piece.ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False
                )

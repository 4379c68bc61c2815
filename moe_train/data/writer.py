"""Tokenises text into a `TokenStore`'s files."""

import os
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig
from moe_train.data.journal import journaled
from moe_train.data.spool import Spool
from moe_train.data.store import StoreInfo
from moe_train.data.store_hash import with_hash
from moe_train.data.tokenizer import (
    SPELT_OUT,
    boundary_ids,
    encode,
    special_spellings,
    start_ids,
    token_dtype,
    uses_special_tokens,
)

NAME = "0"  # of a store in its own folder
OFFSET = struct.Struct("<q")
Bounds = Iterable[tuple[int, int]]  # each document's start and size in the spool

_BATCH_CHARS = 2**19 * min(os.cpu_count() or 1, 32)  # several pieces for each core


class _Cut(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool
    is_formatted: bool  # so its special tokens' spellings are those tokens


class Writing(NamedTuple):
    """What the writer of any store works with."""

    spool: Spool
    tokenizer: PreTrainedTokenizerBase
    data: DataConfig
    remarks: Counter[str]  # each follows its count in a warning
    advance: Callable[[int], None]  # hears of the bytes done

    def cuts(self, bounds: Bounds) -> Iterator[_Cut]:
        """Yield text documents, a piece at a time."""
        special = special_spellings(self.tokenizer)
        for start, size in bounds:
            is_formatted = self.data.keep_special_tokens
            is_counted = False
            pieces = pairwise(chain(self.spool.pieces(start, size), [""]))
            for number, (piece, following) in enumerate(pieces):
                first, last = number == 0, not following
                if not is_formatted and special.search(piece):
                    is_formatted = uses_special_tokens(piece, special, first, last)
                    if not (is_formatted or is_counted):
                        self.remarks[f"document(s) {SPELT_OUT}"] += 1
                        is_counted = True
                yield _Cut(piece, first, last, is_formatted)

    def encoded(self, cuts: list[_Cut]) -> list[list[int]]:
        """Return their tokens: with a document's start, and without its end."""
        start = start_ids(self.tokenizer)
        end_id = boundary_ids(self.tokenizer)[1]
        tokens: dict[int, list[int]] = {}
        for keep in {cut.is_formatted for cut in cuts}:
            texts = {n: cut.text for n, cut in enumerate(cuts) if cut.is_formatted == keep}
            tokens.update(zip(texts, encode(self.tokenizer, [*texts.values()], keep), strict=True))
        for number, cut in enumerate(cuts):
            ids = tokens[number]
            if cut.is_formatted and cut.last and len(ids) > 1 and ids[-1] == end_id:
                ids.pop()
            if cut.first and not (cut.is_formatted and ids[:1] == start):
                ids[:0] = start
        return [tokens[number] for number in range(len(cuts))]


def write_store(folder: Path, bounds: Bounds, writing: Writing) -> StoreInfo:
    dtype = token_dtype(writing.tokenizer)
    end_id = boundary_ids(writing.tokenizer)[1]
    with journaled(folder / NAME, ["tokens", "offsets"], (0, 0, 0)) as journal:
        (tokens, offsets) = journal.files
        (done, total, size) = journal.state
        writing.advance(size)
        # The pieces that are done are still read, which counts their remarks again.
        for cuts, encoded in _encoded_ahead(islice(writing.cuts(bounds), done, None), writing):
            for cut, ids in zip(cuts, encoded, strict=True):
                if cut.first:
                    offsets.write(OFFSET.pack(total))
                total += len(ids)
            tokens.write(np.fromiter(chain.from_iterable(encoded), dtype).data)
            writing.advance(read := sum(len(cut.text.encode()) for cut in cuts))
            done = done + len(cuts)
            size = size + read
            journal.reached((done, total, size))
        documents = offsets.tell() // OFFSET.size
        offsets.write(OFFSET.pack(total))
    return with_hash(folder, StoreInfo(NAME, dtype, documents, total, size, end_id, ""))


def _encoded_ahead(
    cuts: Iterable[_Cut], writing: Writing
) -> Iterator[tuple[list[_Cut], list[list[int]]]]:
    """Yield batches with their tokens.

    The tokenizer works on one while this thread writes the last.
    """
    queue: deque[tuple[list[_Cut], Future[list[list[int]]]]] = deque()
    with ThreadPoolExecutor(1) as pool:
        for batch in batched(cuts):
            queue.append((batch, pool.submit(writing.encoded, batch)))
            if len(queue) > 1:
                yield queue[0][0], queue.popleft()[1].result()
        yield from ((batch, future.result()) for batch, future in queue)


def batched(cuts: Iterable[_Cut]) -> Iterator[list[_Cut]]:
    batch: list[_Cut] = []
    chars = 0
    for cut in cuts:
        batch.append(cut)
        if (chars := chars + len(cut.text)) >= _BATCH_CHARS:
            yield batch
            batch = []
            chars = 0
    if batch:
        yield batch

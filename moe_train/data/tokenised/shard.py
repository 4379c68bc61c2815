"""One token file as documents. A single pass checks its ids, hashes it and indexes it.

A document is a run of ids between end tokens, start tokens, the places that a Megatron index names
and the ends of the file. It is served as tokenised text is: after the start token, if there is one.
In the cache, `starts` has where each begins in the file, and `offsets` is that of a `TokenStore`.
`sums` has the sum of each one's ids.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from moe_train.data.cache import cached_part
from moe_train.data.pinned_files import changed_while_read, reading
from moe_train.data.stamps import Stamp, settled_stamp
from moe_train.data.store import Piece
from moe_train.data.tokenised.formats import TokenFile, changed_in_use
from moe_train.errors import UserError
from moe_train.progress import byte_progress

_BLOCK_TOKENS = 2**19


class Vocabulary(NamedTuple):
    size: int
    boundaries: tuple[int, int]  # the start and end tokens
    opening: list[int]  # what is put before a document


class _CheckedIds:
    """Reads a file's ids, and makes sure that they are those that were indexed."""

    def __init__(self, file: TokenFile, stamp: Stamp, checksum: str) -> None:
        """`checksum` begins with the hash of the ids."""
        self._file = file
        self._stamp = stamp
        self._checksum = checksum

    def read(self, start: int, stop: int) -> NDArray[Any]:
        path = self._file.path
        ids = self._file.read(start, stop)
        with reading(path):
            if self._stamp.holds_for(path):
                return ids
            stamp = settled_stamp(path)
        # A file that was only touched, or replaced by a copy of itself, need not stop a run.
        if not self._checksum.startswith(self._hash()):
            raise changed_in_use(path)
        self._stamp = stamp
        return self._file.read(start, stop)

    def _hash(self) -> str:
        file = self._file
        content = _content_hasher(file)
        for first in range(0, file.tokens, _BLOCK_TOKENS):
            content.update(file.read(first, min(first + _BLOCK_TOKENS, file.tokens)).data)
        return content.hexdigest()


class TokenShard(NamedTuple):
    file: TokenFile
    checked_ids: _CheckedIds
    vocabulary: Vocabulary
    folder: Path
    checksum: str
    documents: int
    tokens: int  # as served

    def offsets(self) -> NDArray[np.int64]:
        return self._indexed("offsets", self.documents + 1)

    def _indexed(self, name: str, count: int) -> NDArray[np.int64]:
        try:
            return np.asarray(np.memmap(self.folder / name, "<i8", "r", shape=count))
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.folder / name}, of the token cache, was removed or cut short while it was "
                "in use; start again, and it is made anew"
            ) from error

    def key(self) -> object:
        return self.checksum, self.vocabulary.boundaries

    def sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each document's length, and the sum of its ids, both without a start token."""
        lengths = np.diff(self.offsets()) - len(self.vocabulary.opening)
        return lengths, self._indexed("sums", self.documents)

    def ids(self, number: int) -> NDArray[Any]:
        start = int(self._indexed("starts", self.documents)[number])
        begins, ends = self.offsets()[number : number + 2].tolist()
        return self.checked_ids.read(start, start + ends - begins - len(self.vocabulary.opening))

    def pieces(self, first: int, stop: int) -> Iterator[Piece]:
        """Yield those served tokens, a piece for each document."""
        offsets = self.offsets()
        opening = self.vocabulary.opening
        low, high = offsets.searchsorted([first, stop - 1], side="right") - [1, 0]
        starts = self._indexed("starts", self.documents)[low:high].tolist()
        for start, begins, ends in zip(
            starts, offsets[low:high].tolist(), offsets[low + 1 : high + 1].tolist(), strict=True
        ):
            shift = start - begins - len(opening)  # from a served token to its place in the file
            ids = self.checked_ids.read(max(start, first + shift), min(ends, stop + 1) + shift)
            before = opening if begins >= first else []
            after = [self.vocabulary.boundaries[1]] if ends <= stop else []
            tokens = np.concatenate([before, ids, after], dtype=np.int64, casting="unsafe")
            yield Piece(tokens[:-1], tokens[1:])


def open_shard(file: TokenFile, vocabulary: Vocabulary) -> TokenShard:
    paths = [file.path, file.idx.path] if file.idx else [file.path]
    with reading(file.path):
        stamps = [settled_stamp(path) for path in paths]

    def build(folder: Path) -> tuple[str, int, int]:
        facts = _write_index(file, vocabulary, folder)
        for path, stamp in zip(paths, stamps, strict=True):
            with reading(path):
                if not stamp.holds_for(path):
                    raise changed_while_read(path)
        return facts

    key = ["shard", stamps, file.dtype.str, vocabulary]
    folder, (checksum, documents, tokens) = cached_part(key, build)
    checked_ids = _CheckedIds(file, stamps[0], checksum)
    return TokenShard(file, checked_ids, vocabulary, folder, checksum, documents, tokens)


def _content_hasher(file: TokenFile) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(file.dtype.str.encode())


def _write_index(file: TokenFile, vocabulary: Vocabulary, folder: Path) -> tuple[str, int, int]:
    """Return the file's checksum, and how many documents and tokens it serves."""
    content = _content_hasher(file)
    layout = xxhash.xxh3_128()
    documents = total = begun = 0
    sum_before_block = sum_before_begun = 0
    with (
        (folder / "starts").open("wb") as starts_file,
        (folder / "offsets").open("wb") as offsets_file,
        (folder / "sums").open("wb") as sums_file,
        byte_progress(f"indexing {file.path.name}", file.tokens * file.dtype.itemsize) as advance,
    ):
        offsets_file.write(bytes(8))
        for first, ids, cuts in _blocks(file):
            _check_ids(file, first, ids, vocabulary.size)
            content.update(ids.data)
            is_mark = np.logical_or.reduce([ids == mark for mark in set(vocabulary.boundaries)])
            # In half steps: a cut lies before its token, and a mark on it.
            edges = np.sort(np.append(2 * cuts, 2 * (first + np.flatnonzero(is_mark)) + 1))
            starts = np.append(begun, (edges + 1) // 2)
            begun = starts[-1]
            lengths = edges // 2 - starts[:-1]
            sizes = lengths[lengths > 0] + len(vocabulary.opening)
            starts_file.write(starts[:-1][lengths > 0].astype("<i8").tobytes())
            offsets_file.write(offsets := (total + sizes.cumsum()).astype("<i8").tobytes())
            layout.update(offsets)
            running = np.append(0, ids.cumsum(dtype=np.int64))
            before = np.append(sum_before_begun, sum_before_block + running[starts[1:] - first])
            sums = sum_before_block + running[edges // 2 - first] - before[:-1]
            sums_file.write(sums[lengths > 0].astype("<i8").tobytes())
            sum_before_begun = before[-1]
            sum_before_block += running[-1]
            documents = documents + len(sizes)
            total = total + int(sizes.sum())
            advance(ids.nbytes)
    return content.hexdigest() + layout.hexdigest(), documents, total


def _blocks(file: TokenFile) -> Iterator[tuple[int, NDArray[Any], NDArray[np.int64]]]:
    """Yield a block's place, its ids, and where in it a document ends whatever the ids are."""
    listed = file.idx.document_starts(file.tokens) if file.idx else iter(())
    cuts = next(listed, np.zeros(0, np.int64))
    for first in range(0, file.tokens, _BLOCK_TOKENS):
        stop = min(first + _BLOCK_TOKENS, file.tokens)
        while not (cuts[-1:] >= stop).any():
            cuts = np.append(cuts, next(listed, [file.tokens]))
        inside, cuts = np.split(cuts, [cuts.searchsorted(stop, side="right")])
        yield (
            first,
            file.read(first, stop),
            np.append(inside, stop) if stop == file.tokens else inside,
        )


def _check_ids(file: TokenFile, first: int, ids: NDArray[Any], size: int) -> None:
    if ids.max() >= size or ids.min() < 0:
        place = int(((ids >= size) | (ids < 0)).argmax())
        raise UserError(
            f"{file.path}: token {first + place + 1:,} has the id {ids[place]}, but the "
            f"tokenizer's ids are 0 to {size - 1}; set data.tokenizer to the one that made the file"
            + (f", and check that its ids are {file.dtype}" if file.form == "flat" else "")
        )

"""Finds the training documents whose tokens are held out, whatever form either side came in.

Documents are compared without their start and end tokens. A signature of each, made of its length
and the sum of its ids, picks the few that are then read and compared in full.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moe_train.data.cache import cached_part, digest, remembered
from moe_train.data.chat.store import ChatStore, PairStore
from moe_train.data.store import StoreInfo, TokenStore, write_numbers
from moe_train.data.store_hash import with_hash
from moe_train.data.writer import NAME

_BLOCK_TOKENS = 2**20
_LENGTH_BITS = 20


class Documents(Protocol):
    def key(self) -> object:
        """Return what changes whenever the documents might."""

    def sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each one's length, and the sum of its ids."""

    def ids(self, number: int) -> NDArray[Any]: ...


class Held(NamedTuple):
    """Documents that are held out: those from `first` on, of which the first may be so in part."""

    documents: Documents
    first: int = 0
    tail: int | None = None  # how many of that first one's last tokens, if not all


class HeldOut:
    def __init__(self, parts: Sequence[Held]) -> None:
        self.parts = parts
        self._key = digest([(part.documents.key(), part.first, part.tail) for part in parts])

    @cached_property
    def _signatures(self) -> list[NDArray[np.int64]]:
        return [_signatures_of(part.documents)[part.first :] for part in self.parts]

    def tails_in(self, documents: Documents) -> dict[int, int | None]:
        """Map each held-out one's number to how many of its last tokens are, or None for all."""
        if not self.parts:
            return {}
        key = ["overlap", documents.key(), self._key]
        return dict(remembered(key, partial(self._find_tails, documents)))

    def _find_tails(self, documents: Documents) -> list[tuple[int, int | None]]:
        signatures = _signatures_of(documents)
        suspects = np.flatnonzero(np.isin(signatures, np.concatenate(self._signatures)))
        tails: dict[bytes, list[int | None]] = {}
        for part, held in zip(self.parts, self._signatures, strict=True):
            for offset in np.flatnonzero(np.isin(held, signatures[suspects])).tolist():
                content = _hash(part.documents, part.first + offset)
                tails.setdefault(content, []).append(None if offset else part.tail)
        found = []
        for number in suspects.tolist():
            if sizes := tails.get(_hash(documents, number)):
                found.append((number, max(filter(None, sizes)) if all(sizes) else None))
        return found


def _signatures_of(documents: Documents) -> NDArray[np.int64]:
    lengths, sums = documents.sizes()
    return (sums << _LENGTH_BITS) + lengths


def _hash(documents: Documents, number: int) -> bytes:
    return hashlib.blake2b(documents.ids(number).astype("<u4").tobytes(), digest_size=16).digest()


class StoredDocuments:
    """Those of a store in the cache. A preference pair counts as one."""

    def __init__(
        self, store: TokenStore, boundaries: tuple[int, int], white_space: Sequence[int] = ()
    ) -> None:
        """Any `white_space` tokens at a document's end are left out too."""
        self._store = store
        self._boundaries = boundaries
        self._white_space = white_space
        self._stride = 2 if isinstance(store, PairStore) else 1

    def key(self) -> object:
        return self._store.info.sha256, self._boundaries, self._white_space, self._stride

    def sizes(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        starts, stops = self._bounds(np.asarray(self._store.offsets[:: self._stride]))
        sums = self._sums_before(np.column_stack([starts, stops]).ravel())
        return stops - starts, sums[1::2] - sums[::2]

    def ids(self, number: int) -> NDArray[Any]:
        edges = self._store.offsets[[number * self._stride, (number + 1) * self._stride]]
        [start], [stop] = self._bounds(edges)
        return self._store.tokens[start:stop]

    def _bounds(self, offsets: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the bounds of the documents at those offsets, without their boundary tokens."""
        tokens = self._store.tokens
        starts = offsets[:-1] + np.isin(tokens[offsets[:-1]], self._boundaries)
        stops = offsets[1:] - np.isin(tokens[offsets[1:] - 1], self._boundaries)
        stops = np.maximum(starts, stops)
        trailing = [*self._boundaries, *self._white_space] if self._white_space else []
        while (is_cut := (stops > starts) & np.isin(tokens[stops - 1], trailing)).any():
            stops -= is_cut
        return starts, stops

    def _sums_before(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the sum of all the ids before each of those places, which ascend."""
        sums = np.zeros(len(places), np.int64)
        total = 0
        for first in range(0, len(self._store.tokens), _BLOCK_TOKENS):
            running = total + self._store.tokens[first : first + _BLOCK_TOKENS].cumsum(dtype="i8")
            inside = slice(*places.searchsorted([first, first + len(running)], side="right"))
            sums[inside] = running[places[inside] - first - 1]
            total = int(running[-1])
        return sums

    def without(self, numbers: Sequence[int]) -> TokenStore | None:
        """Return a cached copy that lacks those documents, or None if it would be empty."""
        is_kept = np.ones(self._store.info.documents // self._stride, bool)
        is_kept[list(numbers)] = False
        if not is_kept.any():
            return None
        write = partial(_write_copy, self._store, is_kept.repeat(self._stride))
        folder, fields = cached_part(["without", self.key(), list(numbers)], write)
        return type(self._store)(folder, StoreInfo(*fields))


def _write_copy(store: TokenStore, is_kept: NDArray[np.bool_], folder: Path) -> StoreInfo:
    lengths = np.diff(store.offsets)[is_kept]
    write_numbers(folder / f"{NAME}.offsets", np.append(0, lengths.cumsum()))
    with (folder / f"{NAME}.tokens").open("wb") as file:
        file.writelines(store.tokens[run].data for run in _runs(store, is_kept))
    labels = None
    if isinstance(store, ChatStore):
        trained = np.memmap(store.file("trained"), bool, "r")
        marks = [trained[run] for run in _runs(store, is_kept)]
        labels = sum(int(run.sum()) for run in marks)
        with (folder / f"{NAME}.trained").open("wb") as file:
            file.writelines(run.data for run in marks)
        write_numbers(folder / f"{NAME}.firsts", np.fromfile(store.file("firsts"), "<i8")[is_kept])
    tokens = int(lengths.sum())
    size = store.info.bytes * tokens // store.info.tokens  # only validation needs it exactly
    counts = {"documents": len(lengths), "tokens": tokens, "bytes": size, "labels": labels}
    return with_hash(folder, store.info._replace(name=NAME, **counts))  # type: ignore[arg-type]


def _runs(store: TokenStore, is_kept: NDArray[np.bool_]) -> Iterator[slice]:
    """Yield the tokens of each run of documents that are kept."""
    edges = store.offsets[np.flatnonzero(np.diff(is_kept, prepend=False, append=False))]
    return map(slice, edges[::2], edges[1::2])

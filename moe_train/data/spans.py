"""Lists of documents, kept in files and handled a block at a time, so that they may be any size."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

# A run of bytes in a spool. `key` is the hash of the document that it is all or part of.
SPAN = np.dtype([("key", "S16"), ("start", "<i8"), ("size", "<i8")])
Spans = NDArray[np.void]
Blocks = Iterable[Spans]

_BLOCK_SPANS = 2**17


def read_spans(path: Path) -> Iterator[Spans]:
    with path.open("rb") as file:
        for data in iter(partial(file.read, _BLOCK_SPANS * SPAN.itemsize), b""):
            yield np.frombuffer(data, SPAN)


def joined(blocks: Blocks) -> Spans:
    return np.concatenate([np.zeros(0, SPAN), *blocks])


def bounds_of(blocks: Blocks) -> Iterator[tuple[int, int]]:
    """Yield each span's start and size."""
    for spans in blocks:
        yield from zip(map(int, spans["start"]), map(int, spans["size"]), strict=True)


def move_sorted(path: Path, target: IO[bytes], depth: int = 0) -> None:
    """Sort stably by key. What is more than a block is first dealt out by the key's next byte."""
    if path.stat().st_size <= _BLOCK_SPANS * SPAN.itemsize or depth == SPAN["key"].itemsize:
        for spans in read_spans(path):
            target.write(spans[np.argsort(spans["key"], kind="stable")].tobytes())
        path.unlink()
        return
    piles = set()
    for spans in read_spans(path):
        digits = spans.view(np.uint8)[depth :: SPAN.itemsize].copy()
        for digit in np.unique(digits):
            piles.add(pile := path.with_name(f"{path.name}.{digit:02x}"))
            with pile.open("ab") as file:
                file.write(spans[digits == digit].tobytes())
    path.unlink()
    for pile in sorted(piles):
        move_sorted(pile, target, depth + 1)

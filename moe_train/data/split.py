"""Holds validation text out of a source, by content alone."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from moe_train.data.spans import Blocks, Spans, joined
from moe_train.data.spool import Spool, character_start

_LOOK_BACK_BYTES = 200


def choose_held(
    spool: Spool, blocks: Callable[[], Blocks], fraction: float, max_bytes: int
) -> Spans:
    """Return the documents with the lowest hashes or, if a few large ones dominate, their tails."""
    total = sum(int(spans["size"].sum()) for spans in _distinct(blocks()))
    budget = max(1, min(max_bytes, int(fraction * total)))
    small = _first(budget, (spans[spans["size"] <= budget] for spans in _distinct(blocks())))
    if small["size"].sum() >= budget:
        return small

    large = joined(spans[spans["size"] > budget] for spans in _distinct(blocks()))
    if any(spool.row(span["start"], span["size"]) for span in large):  # never cut one
        return _first(budget, _distinct(blocks()))
    share = budget / large["size"].sum()
    for tail in large:
        cut = _cut(spool, tail["start"], tail["size"] - max(1, int(share * tail["size"])))
        tail["start"] += cut
        tail["size"] -= cut
    return large


def heads(held: Spans, blocks: Blocks) -> Iterator[Spans]:
    """Yield what is left to train on: of every copy of a held document, all before its tail."""
    held = held[np.lexsort((-held["size"], held["key"]))]  # longest first
    for spans in blocks:
        left = spans.copy()
        left["size"] -= _held_sizes(held, spans)
        yield left[left["size"] > 0]


def tails(held: Spans, blocks: Blocks) -> Iterator[Spans]:
    """Yield where a source's held tails are in its spool, which may have been written again."""
    for spans in _distinct(blocks):
        sizes = _held_sizes(held, spans)
        spans["start"] += spans["size"] - sizes
        spans["size"] = sizes
        yield spans[sizes > 0]


def _held_sizes(held: Spans, spans: Spans) -> NDArray[np.int64]:
    if not len(held):
        return np.zeros(len(spans), np.int64)
    found = held[np.searchsorted(held["key"], spans["key"]) % len(held)]
    return np.where(found["key"] == spans["key"], found["size"], 0)


def _distinct(blocks: Blocks) -> Iterator[Spans]:
    last = None
    for spans in blocks:
        keys = spans["key"]
        yield spans[np.append(keys[0] != last, keys[1:] != keys[:-1])]
        last = keys[-1]


def _first(budget: int, blocks: Blocks) -> Spans:
    """Return the fewest that fill the budget, or else all."""
    taken = joined([])
    for spans in blocks:
        taken = joined([taken, spans])
        if taken["size"].sum() >= budget:
            break
    return taken[: np.searchsorted(taken["size"].cumsum(), budget) + 1]


def _cut(spool: Spool, start: int, offset: int) -> int:
    """Return the start of a line, word or character, at or shortly before `offset`."""
    first = max(0, offset - min(_LOOK_BACK_BYTES, max(4, offset // 20)))
    window = spool.read(start + first, offset - first + 1)
    for separator in (b"\n", b" "):
        if (found := window.rfind(separator, 0, -1)) >= 0:
            return first + found + 1
    return first + character_start(window, len(window) - 1)

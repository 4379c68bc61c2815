"""Holds validation text out of a source, by content alone."""

import numpy as np

from moe_train.data.spool import Spans, Spool, character_start

_LOOK_BACK_BYTES = 200


def hold_out(
    spool: Spool, sources: list[Spans], fraction: float, max_bytes: int
) -> tuple[list[Spans], list[Spans]]:
    """Split each source's documents into training and validation spans.

    What one source holds out, no source trains on, however many copies of it there are.
    """
    held = [_choose(spool, spans, fraction, max_bytes) for spans in sources]
    everything = np.concatenate(held)
    everything = everything[np.lexsort((-everything["size"], everything["key"]))]  # longest first
    train = []
    for spans in sources:
        found = everything[np.searchsorted(everything["key"], spans["key"]) % len(everything)]
        heads = spans.copy()
        heads["size"] -= np.where(found["key"] == spans["key"], found["size"], 0)
        train.append(heads[heads["size"] > 0])
    return train, held


def _choose(spool: Spool, spans: Spans, fraction: float, max_bytes: int) -> Spans:
    """The documents with the lowest hashes or, where a few large ones dominate, their tails."""
    distinct = spans[np.unique(spans["key"], return_index=True)[1]]
    budget = max(1, min(max_bytes, int(fraction * distinct["size"].sum())))
    small = distinct[distinct["size"] <= budget]
    if small["size"].sum() >= budget:
        return small[: np.searchsorted(small["size"].cumsum(), budget) + 1]

    tails = distinct[distinct["size"] > budget]
    if any(spool.row(tail["start"], tail["size"]) for tail in tails):  # never cut one
        return distinct[: np.searchsorted(distinct["size"].cumsum(), budget) + 1]
    share = budget / tails["size"].sum()
    for tail in tails:
        cut = _cut(spool, tail["start"], tail["size"] - max(1, int(share * tail["size"])))
        tail["start"] += cut
        tail["size"] -= cut
    return tails


def without(spans: Spans, others: Spans) -> Spans:
    return spans[~np.isin(spans["key"], others["key"])]


def _cut(spool: Spool, start: int, offset: int) -> int:
    """The start of a line, word or character, at or shortly before `offset`."""
    first = max(0, offset - min(_LOOK_BACK_BYTES, max(4, offset // 20)))
    window = spool.read(start + first, offset - first + 1)
    for separator in (b"\n", b" "):
        if (found := window.rfind(separator, 0, -1)) >= 0:
            return first + found + 1
    return first + character_start(window, len(window) - 1)

"""Bytes as bits with parity, and the two views of those as tokens."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BYTE = 9  # bits, with the parity bit
LONGEST_RUN = 32  # a longer one takes several tokens

# Ids 0 and 1 are the bits. Then come the runs of zeros, those of ones, and these.
_FIRST_RUN = 2
RAW, COMPRESSED, END = range(_FIRST_RUN + 2 * LONGEST_RUN, _FIRST_RUN + 2 * LONGEST_RUN + 3)
VIEWS = {RAW: "raw", COMPRESSED: "compressed"}
ALPHABETS = {RAW: (0, _FIRST_RUN), COMPRESSED: (_FIRST_RUN, RAW)}  # from, and up to
SPELLINGS = [
    *"01",
    *(f"{bit}x{length}" for bit in "01" for length in range(1, LONGEST_RUN + 1)),
    "<raw>",
    "<compressed>",
    "<end>",
]

Ids = NDArray[np.int64]


class Decoded(NamedTuple):
    data: bytes
    parity_errors: list[int]  # the places of those bytes


def to_bits(data: bytes | NDArray[Any]) -> Ids:
    """Return each byte's bits, the most significant first, and a ninth for even parity."""
    eight = np.unpackbits(np.frombuffer(data, np.uint8)[:, None], axis=1).astype(np.int64)
    return np.column_stack([eight, eight.sum(1) % 2]).ravel()


def from_bits(bits: Ids) -> Decoded:
    """Decode bits to bytes. Those of an unfinished last byte are left out."""
    nine = bits[: len(bits) - len(bits) % BYTE].reshape(-1, BYTE)
    parity_errors = np.flatnonzero(nine.sum(1) % 2).tolist()
    return Decoded(np.packbits(nine[:, :-1], axis=1).tobytes(), parity_errors)


def in_view(bits: Ids, view: int) -> Ids:
    """Return a row's tokens, of which the first names the view."""
    if view == RAW or not len(bits):
        return np.append(view, bits)
    places = np.arange(len(bits))
    began = np.maximum.accumulate(np.where(np.diff(bits, prepend=-1), places, 0))
    starts = np.flatnonzero((places - began) % LONGEST_RUN == 0)
    lengths = np.diff(starts, append=len(bits))
    return np.append(view, _FIRST_RUN + bits[starts] * LONGEST_RUN + lengths - 1)


def bits_in(ids: Ids) -> Ids:
    """Return the bits in tokens of either view. A token that is no bit or run gives nothing."""
    ids = ids[ids < RAW]
    values, lengths = np.divmod(ids - _FIRST_RUN, LONGEST_RUN)
    is_run = ids >= _FIRST_RUN
    return np.repeat(np.where(is_run, values, ids), np.where(is_run, lengths + 1, 1))

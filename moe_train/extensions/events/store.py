"""Windows of a table's events.

`NAME.values` holds the sorted events as float32 [events, columns]: a category's code, or a
standardised real, with NaN for an empty one. `NAME.offsets` is where each sequence begins, and
`NAME.scored` [sequences, 2] the run of each that is this store's own. `NAME.names` is Parquet.
The store `NAME.held` shares the values of `NAME`.
"""

from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moe_train.config.events import EventsConfig
from moe_train.data.store import Piece, Store, StoreInfo
from moe_train.data.store_hash import hash_of, read_blocks
from moe_train.records import IGNORE


class EventStore(Store):
    """A row's `targets` say only which events count: 0 for those, and IGNORE for context."""

    def __init__(
        self, folder: Path, info: StoreInfo, columns: int, training: bool, settings: EventsConfig
    ) -> None:
        super().__init__(folder, info)
        self._training = training
        self._settings = settings
        self._names = folder / f"{info.name}.names"
        shared = folder / f"{Path(info.name).stem}.values"
        self.values = np.memmap(shared, "<f4", "r").reshape(-1, columns)
        self._scored = np.memmap(folder / f"{info.name}.scored", "<i8", "r").reshape(-1, 2)
        self._first_rows = cache(self._count_rows)

    def names(self) -> pa.ChunkedArray:
        return pq.read_table(self._names)[0]

    def row_count(self, seq_len: int) -> int:
        return int(self._first_rows(seq_len)[-1])

    def row(self, number: int, seq_len: int) -> list[Piece]:
        """Return a window.

        In training they overlap by the stride; validation scores each event once.
        """
        firsts = self._first_rows(seq_len)
        if number >= firsts[-1]:
            return [self._window(0, 0, 0, 0)]
        sequence = int(firsts.searchsorted(number, side="right")) - 1
        (begin, end) = self._scored[sequence]
        step = self._step(seq_len)
        first = begin + (number - firsts[sequence]) * step
        if self._training:
            return [self._window(sequence, first, first, min(end, first + seq_len))]
        stop = min(end, first + step)
        return [self._window(sequence, max(0, stop - seq_len), first, stop)]

    def ending(self, sequence: int, length: int) -> NDArray[np.float32]:
        """Return a sequence's last events."""
        start, end = self.offsets[sequence : sequence + 2]
        return np.array(self.values[max(start, end - length) : end])

    def _window(self, sequence: int, start: int, first_scored: int, stop: int) -> Piece:
        places = np.arange(start, stop)
        offset = self.offsets[sequence]
        values = np.array(self.values[offset + start : offset + stop])
        return Piece(np.zeros_like(places), np.where(places < first_scored, IGNORE, 0), values)

    def _step(self, seq_len: int) -> int:
        stride = self._settings.stride
        context = self._settings.context
        if self._training:
            return stride or seq_len - 1
        return seq_len // 2 if context is None else seq_len - context

    def _count_rows(self, seq_len: int) -> NDArray[np.int64]:
        lengths = self._scored[:, 1] - self._scored[:, 0]
        step = self._step(seq_len)
        beyond_first = np.maximum(0, lengths - (seq_len if self._training else step))
        return np.append(0, np.where(lengths > 0, 1 - (-beyond_first // step), 0).cumsum())


def store_hash(stem: Path, values_hash: str) -> str:
    return hash_of(chain([values_hash.encode()], read_blocks(stem, "offsets", "scored")))

"""Splits sorted events, and fits vocabularies and scales on the training ones alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from moe_train.config.data import DataConfig
from moe_train.extensions.events.schema import Column, Schema
from moe_train.extensions.events.tables.sorter import Sorted, database
from moe_train.seeds import derive_seed

_BYTES_AN_EVENT = 16  # for `data.val_max_bytes`


class Sequences(NamedTuple):
    names: pa.ChunkedArray
    offsets: NDArray[np.int64]  # where each begins, and last the total


def find_sequences(events: Sorted) -> Sequences:
    names = []
    starts = []
    done = 0
    last = None
    for batch in events.batches("sequence"):
        runs = pc.run_end_encode(batch["sequence"])
        going_on = int(runs.values[0].as_py() == last)
        names.append(runs.values[going_on:])
        starts.append(done + np.append(0, runs.run_ends.to_numpy()[:-1])[going_on:])
        done = done + len(batch)
        last = runs.values[-1].as_py()
    return Sequences(pa.chunked_array(names), np.append(np.concatenate(starts), done))


def training_lengths(sequences: Sequences, data: DataConfig) -> NDArray[np.int64]:
    """Return how many of each sequence's first events are for training."""
    lengths = np.diff(sequences.offsets)
    share = min(data.val_fraction, data.val_max_bytes / _BYTES_AN_EVENT / lengths.sum())
    if data.events.split == "time":
        # Rounded over the running total, so that short sequences give their share too.
        held = np.diff(np.ceil(sequences.offsets * share - 1e-9).astype(np.int64))
        kept: NDArray[np.int64] = np.maximum(1, lengths - held)
        return kept
    order = np.argsort([derive_seed(name) for name in sequences.names.to_pylist()])
    enough = lengths[order].cumsum().searchsorted(share * lengths.sum()) + 1
    lengths[order[: min(enough, len(order) - 1)]] = 0
    return lengths


def fit_schema(
    known: Schema | None,
    events: Sorted,
    sequences: Sequences,
    kept: NDArray[np.int64],
    data: DataConfig,
    scratch: Path,
) -> Schema:
    """Fit the new columns, which follow the known ones. Those stay as they are."""
    kept_columns = known.columns if known else []

    def training(field: str) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in events.batches(field):
            places = np.arange(done, done := done + len(batch))
            owners = sequences.offsets.searchsorted(places, side="right") - 1
            yield batch.filter(places - sequences.offsets[owners] < kept[owners])

    columns = [
        _fit_real(name, training(f"c{n}"))
        if kind == "real"
        else _fit_category(name, training(f"c{n}"), f"c{n}", data.events.max_categories, scratch)
        for n, (name, kind) in enumerate(events.kinds.items())
        if n >= len(kept_columns)
    ]
    return Schema(columns=kept_columns + columns, inputs=len(data.events.inputs))


def _fit_real(name: str, batches: Iterator[pa.RecordBatch]) -> Column:
    count = 0
    mean = 0.0
    squares = 0.0
    for batch in batches:
        if len(values := batch[0].drop_null().to_numpy()):
            gap = values.mean() - mean
            total = count + len(values)
            squares += values.var() * len(values) + gap**2 * count * len(values) / total
            count = total
            mean = mean + gap * len(values) / total
    std = (squares / max(1, count)) ** 0.5
    return Column(name=name, kind="real", mean=mean, std=std if std > 1e-12 * abs(mean) else 1)


def _fit_category(
    name: str, batches: Iterator[pa.RecordBatch], field: str, most: int, scratch: Path
) -> Column:
    with database(scratch) as connection:
        cells = pa.RecordBatchReader.from_batches(pa.schema({field: pa.string()}), batches)
        connection.register("cells", cells)
        counting = f"SELECT {field} AS value, count(*) AS n FROM cells GROUP BY 1"
        connection.execute(f"CREATE TEMP TABLE counts AS {counting}")
        commonest = f"SELECT * FROM counts WHERE value <> '' ORDER BY n DESC, value LIMIT {most}"
        top = dict(connection.execute(commonest).fetchall())
        totals = "SELECT coalesce(sum(n) FILTER (value = ''), 0), sum(n) FROM counts"
        [[empty, total]] = connection.execute(totals).fetchall()
    counts = [empty, total - empty - sum(top.values()), *top.values()]
    return Column(name=name, kind="category", labels=list(top), counts=counts)

"""Writes the files of an `EventStore`."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moe_train.data.store import StoreInfo, write_numbers
from moe_train.extensions.events.schema import EMPTY, FIRST_LABEL, OTHER, Column, Schema
from moe_train.extensions.events.statistics import Sequences
from moe_train.extensions.events.store import store_hash
from moe_train.extensions.events.tables.sorter import Sorted


def write_values(path: Path, events: Sorted, schema: Schema, notes: list[str], label: str) -> str:
    """Write the events' values, and return their hash."""
    content = hashlib.sha256()
    others = np.zeros(len(schema.columns), np.int64)
    total = 0
    with path.open("wb") as file:
        for batch in events.batches(*(f"c{n}" for n in range(len(schema.columns)))):
            values = np.column_stack(list(map(_encoded, schema.columns, batch.columns)))
            others = others + (values == OTHER).sum(0)
            total = total + len(values)
            content.update(data := values.astype("<f4").tobytes())
            file.write(data)
    notes += [
        f"{Path(label).name}: in {count:,} of {total:,} events, {column.name} has a value beyond "
        f'the {len(column.labels):,} that are kept from training, and counts as "other"'
        for column, count in zip(schema.columns, others, strict=True)
        if column.kind == "category" and count > total / 100
    ]
    return content.hexdigest()


def _encoded(column: Column, cells: pa.Array) -> NDArray[np.float64]:
    if column.kind == "real":
        return np.asarray((cells.to_numpy(zero_copy_only=False) - column.mean) / column.std)
    codes = pc.index_in(cells, pa.array(column.labels, pa.string())).fill_null(OTHER - FIRST_LABEL)
    is_empty = pc.equal(cells, "").to_numpy(zero_copy_only=False)
    return np.where(is_empty, EMPTY, codes.to_numpy() + FIRST_LABEL)


def write_part(
    folder: Path,
    name: str,
    sequences: Sequences,
    begins: NDArray[np.int64],
    ends: NDArray[np.int64],
    values_hash: str,
) -> StoreInfo:
    """Write a store that scores each sequence from its place in `begins` to that in `ends`."""
    write_numbers(folder / f"{name}.offsets", sequences.offsets)
    write_numbers(folder / f"{name}.scored", np.column_stack([begins, ends]))
    pq.write_table(pa.table({"sequence": sequences.names}), folder / f"{name}.names")
    events = int((ends - begins).sum())
    return StoreInfo(name, "<f4", len(begins), events, 0, 0, store_hash(folder / name, values_hash))

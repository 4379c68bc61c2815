"""Parquet that is small on disk and vast in memory."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moe_train import UserError, limits
from moe_train.data.readers.parquet import read_parquet
from moe_train.data.readers.rows import RowReader

ROWS = 256
REPEATS = pa.DictionaryArray.from_arrays(np.zeros(ROWS, np.int32), ["a" * 2**14])
SINGLY = np.arange(ROWS + 1, dtype=np.int32)
TURNS = pa.ListArray.from_arrays(SINGLY, pa.StructArray.from_arrays([REPEATS], ["content"]))
TABLES = {
    "dictionary": ({"text": REPEATS}, {}),
    "dictionary in turns": ({"messages": TURNS}, {}),
    "dictionary in a map": (
        {"messages": pa.MapArray.from_arrays(SINGLY, ["k"] * ROWS, REPEATS.cast("str"))},
        {},
    ),
    "shared prefixes": (
        {"text": REPEATS.cast("str")},
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "plain": ({"text": REPEATS.cast("str")}, {"use_dictionary": False}),
    "fixed size": ({"text": REPEATS.cast("binary").cast(pa.binary(2**14))}, {}),
}


def rows_of(columns, **options):
    pq.write_table(
        pa.table(columns), "a.parquet", compression="zstd", store_schema=False, **options
    )
    return [row for row, _ in read_parquet(Path("a.parquet"), RowReader("text"))]


@pytest.mark.parametrize("name", TABLES)
def test_repeats_count_towards_the_limit_however_they_are_stored(name, monkeypatch):
    columns, options = TABLES[name]
    assert len(rows_of(columns, **options)) == ROWS
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", 2**20)
    with pytest.raises(UserError, match="expands to over 500 times its size"):
        rows_of(columns, **options)


def test_a_column_that_is_not_used_is_not_read(monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", 2**20)
    assert rows_of({"text": ["a"] * ROWS, "notes": REPEATS}) == [{"text": "a"}] * ROWS


@pytest.mark.parametrize("others", [0, 500])
def test_a_row_of_too_many_values_is_refused(others, monkeypatch):
    monkeypatch.setattr(limits, "ROW_VALUES", 1000)
    with pytest.raises(UserError, match="a row has over 1,000 values"):
        rows_of({"input_ids": [[1]] * others + [[1] * 2000]})

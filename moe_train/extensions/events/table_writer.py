"""Writes a table that appears only when it is whole, and that no spreadsheet will run."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from moe_train.errors import UserError
from moe_train.files import drafted_file

_FORMULA = re.compile(r"(?![-+]\d+(\.\d+)?$)\s*[=+@\uff1d\uff0b\uff0d\uff20-]|[\t\r]")


def write_table(path: Path, parts: Iterator[pa.Table]) -> None:
    first = next(parts)
    parts = chain([first], parts)
    suffix = path.suffix.lower()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafted_file(path) as draft:
            if suffix == ".parquet":
                with pq.ParquetWriter(draft, first.schema) as writer:
                    for part in parts:
                        writer.write_table(part)
            else:
                _write_text(draft, "\t" if suffix == ".tsv" else ",", first.column_names, parts)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def _write_text(path: Path, delimiter: str, names: list[str], parts: Iterator[pa.Table]) -> None:
    # Text is always quoted, so that a spreadsheet that splits on semicolons finds no new cell.
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(
            file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
        )
        writer.writerow(map(_as_cell, names))
        for part in parts:
            columns = (map(_as_cell, column.to_pylist()) for column in part.columns)
            writer.writerows(zip(*columns, strict=True))


def _as_cell(value: str | float) -> str | float:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

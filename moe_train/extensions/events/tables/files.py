"""A table file's wanted columns, in chunks of text cells."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from moe_train.config.data import Quotes
from moe_train.config.events import Kind
from moe_train.data.readers.csv_rows import Header, Rows, read_table
from moe_train.data.readers.formats import is_foreign, is_parquet
from moe_train.data.readers.json_rows import read_json
from moe_train.data.readers.parquet import parquet_batches, parquet_schema
from moe_train.data.readers.rows import cell_text, match_field
from moe_train.data.readers.streams import open_text, read_head
from moe_train.errors import UserError

CHUNK = 2**16
_JSON_START = re.compile(r"\s*(\[\s*)?\{")

Wanted = dict[str, str]  # each column, and the key that names it


class Chunk(NamedTuple):
    lines: list[int]
    cells: dict[str, pa.Array]  # without space around them, and "" where empty


class Table(Protocol):
    place: str  # with a line's number after it, says where a cell is
    delimiter: str = ","
    typed: Mapping[str, Kind] = {}  # the columns whose kind the file itself gives

    def chunks(self) -> Iterator[Chunk]: ...


def open_table(path: Path, wanted: Wanted, encoding: str, quotes: Quotes) -> Table:
    head = read_head(path)
    if is_parquet(head):
        return _Parquet(path, wanted)
    if is_foreign(head):
        raise UserError(
            f"{path} is not CSV, TSV, JSON or Parquet (plain, gzip or zstd); convert it"
        )
    with open_text(path, encoding) as text:
        if _JSON_START.match(text.read(len(head))):
            return _Json(path, wanted, encoding)
    return _Delimited(path, wanted, encoding, quotes)


def find_columns(names: list[str], wanted: Wanted, where: str) -> dict[str, str]:
    """Map each wanted column to its name in the file."""
    found = {}
    for column, key in wanted.items():
        name = match_field(names, column)
        if name is None or names.count(name) > 1:
            listed = ", ".join(repr(name[:40]) for name in names[:40]) or "none"
            raise UserError(
                f"{where}: no column {column!r}, or more than one; the columns are {listed}. "
                f"Rename it, or change data.events.{key}"
            )
        found[column] = name
    return found


class _Delimited(Table):
    def __init__(self, path: Path, wanted: Wanted, encoding: str, quotes: Quotes) -> None:
        self._path = path
        self.place = f"{path}, line"
        self._wanted = wanted
        with open_text(path, encoding) as text:
            header, _ = read_table(text, path, self._merit, quotes)
        found = find_columns(header.names, wanted, f"{self.place} {header.line}")
        self._places = {column: header.names.index(name) for column, name in found.items()}
        self.delimiter = header.delimiter
        self._encoding = encoding
        self._quotes = quotes

    def _merit(self, header: Header) -> tuple[int, int]:
        """Return how many wanted columns it has. Of lines with none, an error shows the widest."""
        found = sum(match_field(header.names, column) is not None for column in self._wanted)
        return found, 0 if found else header.width

    def chunks(self) -> Iterator[Chunk]:
        with open_text(self._path, self._encoding) as text:
            _, rows = read_table(text, self._path, self._merit, self._quotes)
            while (chunk := self._gathered(islice(rows, CHUNK))).lines:
                yield chunk

    def _gathered(self, rows: Rows) -> Chunk:
        """Gather the wanted cells. No row is kept whole, since it may have hundreds of others."""
        lines: list[int] = []
        kept: dict[int, list[str]] = {at: [] for at in self._places.values()}
        for line, row in rows:
            lines.append(line)
            for at, cells in kept.items():
                cells.append(row[at])
        arrays = {name: pa.array(kept[at], pa.string()) for name, at in self._places.items()}
        return Chunk(lines, {name: _cleaned(cells) for name, cells in arrays.items()})


class _Json(Table):
    """Objects, on lines or in an array. A field that a row lacks is empty there."""

    def __init__(self, path: Path, wanted: Wanted, encoding: str) -> None:
        self.place = f"{path}, row"
        self._path = path
        self._encoding = encoding
        names = dict.fromkeys(name for row, _ in self._rows() for name in row)
        self._names = find_columns(list(names), wanted, str(path))

    def _rows(self) -> Iterator[tuple[dict[str, Any], str]]:
        with open_text(self._path, self._encoding) as text:
            for row, place in read_json(text, self._path):
                if not isinstance(row, dict):
                    raise UserError(f"{place}: an event must be an object; got {row!r:.40}")
                yield row, place

    def chunks(self) -> Iterator[Chunk]:
        names = self._names.values()
        rows = (
            [_spelt(row.get(name), name, place) for name in names] for row, place in self._rows()
        )
        done = 0
        while chunk := list(islice(rows, CHUNK)):
            columns = zip(self._names, zip(*chunk, strict=True), strict=True)
            cells = {column: _cleaned(pa.array(texts, pa.string())) for column, texts in columns}
            yield Chunk(list(range(done + 1, done + 1 + len(chunk))), cells)
            done += len(chunk)


def _spelt(value: object, name: str, place: str) -> str:
    """Return a JSON value as a table of text would have it."""
    if isinstance(value, list | dict):
        raise UserError(f"{place}: the field {name!r} holds {value!r:.40}, not a single value")
    if isinstance(value, float) and math.isnan(value):
        return ""
    return cell_text(None if value is None else str(value), name, place)


def _cleaned(cells: pa.Array) -> pa.Array:
    """Trim the cells, and join each accent that is a character of its own to its letter."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return cells
    return pa.array((unicodedata.normalize("NFC", cell) for cell in cells.to_pylist()), pa.string())


class _Parquet(Table):
    def __init__(self, path: Path, wanted: Wanted) -> None:
        self._path = path
        self.place = f"{path}, row"
        schema = parquet_schema(path)
        self._names = find_columns(schema.names, wanted, str(path))
        self.typed: dict[str, Kind] = {}
        for column, name in self._names.items():
            if pa.types.is_nested(kind := schema.field(name).type):
                raise UserError(
                    f"{path}: the column {name!r} holds {kind}, not single values; leave it out of "
                    f"data.events.{wanted[column]}"
                )
            is_real = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
            self.typed[column] = "real" if is_real else "category"

    def chunks(self) -> Iterator[Chunk]:
        done = 0
        for batch in parquet_batches(self._path, list({*self._names.values()}), CHUNK):
            cells = {
                column: _cleaned(batch[name].cast(pa.string()).fill_null(""))
                for column, name in self._names.items()
            }
            yield Chunk(list(range(done + 1, done + 1 + len(batch))), cells)
            done += len(batch)

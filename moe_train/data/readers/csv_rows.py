"""Rows of delimited text, as programs and spreadsheets save it."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from moe_train import limits
from moe_train.data.readers.rows import (
    Row,
    find_fields,
    match_field,
    missing_field,
    read_row,
    require_fields,
)
from moe_train.data.readers.streams import lines_of, too_long
from moe_train.errors import UserError

HEADER_SEARCH_LINES = 30

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_EXCEL_HINT = re.compile(r'"?sep=."?\s*$')


class Header(NamedTuple):
    line: int  # counted from 0; titles and blank lines may stand above
    delimiter: str
    names: list[str]


def find_header(lines: list[str], field: str) -> Header | None:
    """The first line with `field` among its cells, or else with a conversation's fields."""
    return _first_with(lines, lambda names: match_field(names, field)) or _first_with(
        lines, lambda names: find_fields(names, field)
    )


def _first_with(lines: list[str], has_fields: Callable[[list[str]], object]) -> Header | None:
    """Only if the lines above it could be titles."""
    widest_above: dict[str, int] = {}
    for header in _splits(lines):
        width = sum(bool(name.strip()) for name in header.names)
        above = widest_above.get(header.delimiter, 0)
        # Below a line as wide as itself it is a row, which happens to hold the field's name.
        if has_fields(header.names) and (above < width or _follows_gap(lines, header)):
            return header
        widest_above[header.delimiter] = max(above, width)
    return None


def _follows_gap(lines: list[str], header: Header) -> bool:
    """Whether the nearest line above is empty, and the only empty one among its neighbours."""
    empty = [not line.strip(_DELIMITERS + " \n") for line in lines]
    return empty[header.line - 1] and not any(empty[header.line + 1 : header.line + 3])


def read_csv(text: TextIO, path: Path, field: str) -> Iterator[Row]:
    rest = lines_of(text, path)
    lines = list(islice(rest, HEADER_SEARCH_LINES))
    if (header := find_header(lines, field)) is None:
        splits = list(_splits(lines))
        if not splits:
            return
        likeliest = next((split for split in splits if len(split.names) > 1), splits[0])
        raise missing_field(likeliest.names, field, f"{path}, line {likeliest.line + 1}")
    fields = require_fields(header.names, field, f"{path}, line {header.line + 1}")
    columns = {name: header.names.index(name) for name in fields}
    for line, cells in table_rows(chain(lines[header.line + 1 :], rest), header, path):
        yield read_row(
            {name: cells[at] for name, at in columns.items()}, field, f"{path}, line {line}"
        )


def header_with(lines: list[str], columns: list[str]) -> Header:
    """The first line that has the most of them, or else the first of the widest."""

    def merit(header: Header) -> tuple[int, int]:
        found = sum(match_field(header.names, column) is not None for column in columns)
        return found, 0 if found else sum(bool(name.strip()) for name in header.names)

    return max(_splits(lines), key=merit, default=Header(0, ",", []))


def table_rows(lines: Iterator[str], header: Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    """From the lines below the header: each row that has something, and the line it starts on."""
    width = len(header.names)
    named = max(index for index, name in enumerate(header.names) if name.strip()) + 1
    for line, cells in _rows(lines, header, path):
        if not any(map(str.strip, cells)) or cells == header.names:
            continue  # an empty row, or the header again in concatenated files
        if len(cells) < named or any(map(str.strip, cells[width:])):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells where the header has {width}; put text "
                f"that holds {header.delimiter!r} or a line break in double quotes"
            )
        yield line, cells


def _rows(lines: Iterator[str], header: Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line it starts on."""
    csv.field_size_limit(limits.ROW_CHARS)
    # `id, "text"` is common, but only a header spelt that way shows that the space is not text.
    padded = len(header.names) > 1 and all(name[:1] == " " for name in header.names[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    first = line = header.line + 2
    try:
        for cells in reader:
            yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {line}") from error
        raise UserError(
            f"{path}, line {line}: broken quoting ({error}); "
            'close the quoted cell, and write a quote inside it as ""'
        ) from error


def _splits(lines: list[str]) -> Iterator[Header]:
    """Each way to read each line as a header, the widest first."""
    for number, line in enumerate(lines):
        if not line.strip() or _EXCEL_HINT.match(line):
            continue
        splits = []
        for delimiter in _ONE_COLUMN + _DELIMITERS:
            names = next(csv.reader([line[:10_000]], delimiter=delimiter))
            splits.append(Header(number, delimiter, [_unquoted(name) for name in names]))
        yield from sorted(splits, key=lambda split: -len(split.names))


def _unquoted(name: str) -> str:
    """The csv module leaves the quotes on a cell that begins with a space."""
    return re.sub(r'^( +)"(.*)"$', r"\1\2", name)

"""Rows of delimited text, as programs and spreadsheets save it.

The header is found by the columns that are wanted. DuckDB's sniffer goes by the rows' shape, and
silently drops or shifts rows of prose.
"""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from moe_train import limits
from moe_train.data.readers.rows import Row, find_fields, match_field, read_row, require_fields
from moe_train.data.readers.streams import lines_of, too_long
from moe_train.errors import UserError

_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_EXCEL_HINT = re.compile(r'"?sep=."?\s*$')

Rows = Iterator[tuple[int, list[str]]]  # the line that each starts on, and its cells


class Header(NamedTuple):
    line: int  # titles and blank lines may stand above
    delimiter: str
    names: list[str]
    width: int  # how many of the names are not blank
    below_titles: bool  # if not, it may be a row that happens to hold a column's name


def read_csv(text: TextIO, path: Path, field: str) -> Iterator[Row]:
    def merit(header: Header) -> int:
        if not find_fields(header.names, field):
            return len(header.names) > 1  # the likeliest, for the error to list
        if not header.below_titles:
            return -1
        return 3 if match_field(header.names, field) else 2  # text before a conversation

    header, rows = read_table(text, path, merit)
    if header.names:
        fields = require_fields(header.names, field, f"{path}, line {header.line}")
        columns = {name: header.names.index(name) for name in fields}
        for line, cells in rows:
            row = {name: cells[at] for name, at in columns.items()}
            yield read_row(row, field, f"{path}, line {line}")


def read_table(text: TextIO, path: Path, merit: Callable[[Header], Any]) -> tuple[Header, Rows]:
    """The first header of the highest merit, and the rows below it that have something."""
    rest = lines_of(text, path)
    lines = list(islice(rest, _HEADER_SEARCH_LINES))
    header = max(possible_headers(lines), key=merit, default=Header(1, ",", [], 0, True))
    return header, _rows(chain(lines[header.line :], rest), header, path)


def possible_headers(lines: list[str]) -> Iterator[Header]:
    """Each way to split each line, the one with the most cells first."""
    empty = [not line.strip(_DELIMITERS + " \n") for line in lines]
    widest = dict.fromkeys(_ONE_COLUMN + _DELIMITERS, 0)
    for at, line in enumerate(lines):
        if not line.strip() or _EXCEL_HINT.match(line):
            continue
        follows_gap = empty[at - 1] and not any(empty[at + 1 : at + 3])
        splits = {mark: next(csv.reader([line[:10_000]], delimiter=mark)) for mark in widest}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            # The csv module leaves the quotes on a cell that begins with a space.
            names = [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
            width = sum(bool(name.strip()) for name in names)
            yield Header(at + 1, delimiter, names, width, follows_gap or width > widest[delimiter])
            widest[delimiter] = max(widest[delimiter], width)


def _rows(lines: Iterator[str], header: Header, path: Path) -> Rows:
    csv.field_size_limit(limits.ROW_CHARS)
    names, line = header.names, header.line + 1
    named = max(index for index, name in enumerate(names) if name.strip()) + 1
    # `id, "text"` is common, but only a header spelt that way shows that the space is not text.
    padded = len(names) > 1 and all(name[:1] == " " for name in names[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=padded, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != names:  # joined files repeat the header
                if len(cells) < named or any(map(str.strip, cells[len(names) :])):
                    raise UserError(
                        f"{path}, line {line}: {len(cells)} cells where the header has "
                        f"{len(names)}; put text that holds {header.delimiter!r} or a line break "
                        "in double quotes"
                    )
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {line}") from error
        raise UserError(
            f"{path}, line {line}: broken quoting ({error}); "
            'close the quoted cell, and write a quote inside it as ""'
        ) from error

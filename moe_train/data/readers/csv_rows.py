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
from moe_train.config.data import Quotes
from moe_train.data.readers.rows import Records, RowReader
from moe_train.data.readers.streams import lines_of, too_long
from moe_train.errors import UserError

_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_EXCEL_HINT = re.compile(r'"?sep=."?\s*$')
_NUMBER = re.compile(r"[-+]?\d[\d.,:/TZ+ -]*")  # or a date
# With one column, nothing shows whether the quotes are strays.
_JOINED = (
    "row(s) span several lines between double quotes; set data.quotes=text if each line is a row, "
    "or data.quotes=csv if not"
)

Rows = Iterator[tuple[int, list[str]]]  # the line that each starts on, and its cells


class Header(NamedTuple):
    line: int  # titles and blank lines may stand above
    delimiter: str
    names: list[str]
    width: int  # how many of the names are not blank
    below_titles: bool  # if not, it may be a row that happens to hold a column's name


def read_csv(text: TextIO, path: Path, reader: RowReader, quotes: Quotes) -> Records:
    def merit(header: Header) -> int:
        if not reader.wanted(header.names):
            return len(header.names) > 1  # the likeliest, for the error to list
        if not header.below_titles:
            return -1
        return 3 if reader.has_text(header.names) else 2  # text before a conversation

    header, rows = read_table(text, path, merit, quotes)
    if header.names:
        fields = reader.select(header.names, f"{path}, line {header.line}")
        columns = {name: header.names.index(name) for name in fields}
        for line, cells in rows:
            if header.width == 1 and quotes == "auto" and any("\n" in cell for cell in cells):
                reader.tally.remarks[_JOINED] += 1
            yield {name: cells[at] for name, at in columns.items()}, f"{path}, line {line}"


def read_table(
    text: TextIO, path: Path, merit: Callable[[Header], Any], quotes: Quotes
) -> tuple[Header, Rows]:
    """Return the first header of the highest merit, and the rows below it that have something."""
    rest = lines_of(text, path)
    lines = list(islice(rest, _HEADER_SEARCH_LINES))
    header = max(possible_headers(lines), key=merit, default=Header(1, ",", [], 0, True))
    return header, _rows(chain(lines[header.line :], rest), header, path, quotes)


def possible_headers(lines: list[str]) -> Iterator[Header]:
    """Yield each way to split each line, the one with the most cells first."""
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


def _rows(lines: Iterator[str], header: Header, path: Path, quotes: Quotes) -> Rows:
    csv.field_size_limit(limits.ROW_CHARS)
    names = header.names
    line = header.line + 1
    named = max(index for index, name in enumerate(names) if name.strip()) + 1
    # `id, "text"` is common, but only a header spelt that way shows that the space is not text.
    padded = len(names) > 1 and all(name[:1] == " " for name in names[1:])
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=padded,
        strict=True,
        quoting=csv.QUOTE_NONE if quotes == "text" else csv.QUOTE_MINIMAL,
    )
    try:
        for cells in reader:
            last = header.line + reader.line_num
            if last > line and quotes == "auto" and _holds_rows(cells, header.delimiter):
                raise UserError(
                    f"{path}, lines {line} to {last}: these look like rows, but two double quotes "
                    "make one cell of them; set data.quotes=text if quotes are ordinary "
                    "characters here, or data.quotes=csv if it is one cell"
                )
            if any(map(str.strip, cells)) and cells != names:  # joined files repeat the header
                if len(cells) < named or any(map(str.strip, cells[len(names) :])):
                    raise UserError(
                        f"{path}, line {line}: {len(cells)} cells where the header has "
                        f"{len(names)}; put text that holds {header.delimiter!r} or a line break "
                        "in double quotes"
                    )
                yield line, cells
            line = last + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {line}") from error
        raise UserError(
            f"{path}, line {line}: broken quoting ({error}); close the quoted cell, and write a "
            'quote inside it as "", or set data.quotes=text if no cell is quoted'
        ) from error


def _holds_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether the lines of one quoted cell would, unquoted, be rows like the first."""
    lines = delimiter.join(cells).split("\n")
    first, *rest = (line.split(delimiter) for line in lines if line.strip() or line is lines[0])
    if not rest or any(len(row) != len(cells) for row in [first, *rest]):
        return False
    evidence = 0
    for at in (at for at, cell in enumerate(cells) if "\n" not in cell):
        filled = [row[at] for row in rest if row[at].strip()]
        if _NUMBER.fullmatch(first[at].strip()):
            evidence += 3 * sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in filled)
        elif delimiter != ",":  # prose seldom has it, and indented code leaves the cell empty
            evidence += len(filled) * (3 if delimiter == "\t" else 1)
        else:  # in prose a space follows a comma
            evidence += sum(not row[max(at, 1)].startswith(" ") for row in rest)
    return evidence >= max(3, len(rest) / 2)

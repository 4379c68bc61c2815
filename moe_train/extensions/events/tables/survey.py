"""Looks through a file's cells, to learn how it writes numbers and dates, before any is read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from moe_train.config.events import EventsConfig, Kind
from moe_train.errors import UserError
from moe_train.extensions.events.tables.dates import ORDERS, depends_on_order, read_date
from moe_train.extensions.events.tables.files import Table
from moe_train.extensions.events.tables.numbers import MARKS, is_gap, is_whole, read_number

_INTEGER = re.compile(r"-?\d+", re.ASCII)


class Cell(NamedTuple):
    text: str
    line: int


@dataclass
class _Seen:
    """Of one column. A reading is a decimal mark, or an order of dates."""

    filled: int = 0
    misfits: dict[str, Cell] = field(default_factory=dict)  # by reading, the first it fails on
    fitting: dict[str, int] = field(default_factory=dict)
    fractional: set[str] = field(default_factory=set)  # marks under which one has decimals
    two_way_number: Cell | None = None  # the first that the readings disagree on
    two_way_date: Cell | None = None
    comma: bool = False  # whether one that reads two ways has a comma
    bare: bool = False  # whether one is nothing but digits

    def fits(self, readings: tuple[str, ...]) -> list[str]:
        return [reading for reading in readings if reading not in self.misfits]


class Survey:
    def __init__(self, table: Table, settings: EventsConfig) -> None:
        self.table = table
        self._settings = settings
        mark = "." if table.typed else settings.decimal  # typed cells were spelt by us
        self._marks: tuple[str, ...] = (mark,) if mark else MARKS
        self._orders = (settings.date_format,) if settings.date_format else tuple(ORDERS)
        self._seen: dict[str, _Seen] = {}
        self.rows = 0
        for lines, cells in table.chunks():
            self.rows += len(lines)
            for column, values in cells.items():
                labels = settings.types.get(column) == "category" or column not in settings.columns
                if column in settings.order or not labels:
                    self._look(self._seen.setdefault(column, _Seen()), column, values, lines)

    def _look(self, seen: _Seen, column: str, values: pa.Array, lines: list[int]) -> None:
        ordering = column in self._settings.order
        groups = pa.table({"cell": values, "line": lines}).group_by("cell")
        table = groups.aggregate([("line", "min"), ("line", "count")]).sort_by("line_min")
        distinct = table.select(["cell", "line_min", "line_count"]).to_pydict()
        for text, line, count in zip(*distinct.values(), strict=True):
            if is_gap(text) and not ordering:
                continue
            seen.filled += count
            if _INTEGER.fullmatch(text):
                seen.bare = True
                read: dict[str, Decimal | None] = dict.fromkeys(self._marks, Decimal(0))
            else:
                read = {mark: read_number(text, mark) for mark in self._marks}
                seen.fractional |= {
                    m for m, n in read.items() if n is not None and not is_whole(text, m)
                }
                if len({*read.values()} - {None}) > 1:
                    seen.two_way_number = seen.two_way_number or Cell(text, line)
                    seen.comma |= "," in text
            if ordering:
                read |= self._dates(seen, Cell(text, line))
            for reading, value in read.items():
                seen.fitting[reading] = seen.fitting.get(reading, 0) + count * (value is not None)
                if value is None:
                    seen.misfits.setdefault(reading, Cell(text, line))

    def _dates(self, seen: _Seen, cell: Cell) -> dict[str, Decimal | None]:
        orders = seen.fits(self._orders)
        if not orders or not depends_on_order(cell.text):
            return dict.fromkeys(orders, _date(cell.text, orders[0]) if orders else None)
        read = {order: _date(cell.text, order) for order in orders}
        if len({*read.values()} - {None}) > 1:
            seen.two_way_date = seen.two_way_date or cell
        return read

    def kind(self, column: str) -> Kind | None:
        """Return the kind that this file's cells suggest, or None if they are all empty."""
        seen = self._seen.get(column, _Seen())
        if column in self._settings.order and self.is_dated(column):
            return "real"
        if column in self.table.typed or not seen.filled:
            return self.table.typed.get(column)
        mostly = [m for m in seen.fractional if seen.fitting[m] > seen.filled / 2]
        if not seen.fits(self._marks):
            return "real" if mostly else "category"  # if real, reading it names the stray cell
        return "real" if seen.fractional and self._mark(column) in seen.fractional else "category"

    def is_dated(self, column: str) -> bool:
        """Return whether a column in `order` holds dates, and not numbers."""
        seen = self._seen.get(column, _Seen())
        fits_format = bool(self._settings.date_format and seen.fits(self._orders))
        return fits_format or not seen.fits(self._marks)

    def label_reader(self, column: str) -> Callable[[str], str]:
        """Return a reader that keeps a label, but for a boolean's case and digit grouping."""
        seen = self._seen.get(column, _Seen())
        numeric = seen.filled and not self.table.typed and seen.fits(self._marks)
        grouped = numeric and self.kind(column) == "category"

        def read(cell: str) -> str:
            if grouped and re.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})+", cell):
                return re.sub("[.,]", "", cell)
            return cell.lower() if cell.lower() in ("true", "false") else cell

        return read

    def number_reader(self, column: str) -> Callable[[str], Decimal | None]:
        seen = self._seen.get(column, _Seen())
        ordering = column in self._settings.order
        if seen.fits(self._marks) and not (ordering and self.is_dated(column)):
            return partial(read_number, mark=self._mark(column))
        if ordering and (orders := seen.fits(self._orders)):
            if len(orders) > 1 and seen.two_way_date:
                formats = " or ".join(f"'{ORDERS[order]}'" for order in orders)
                raise self._fault(
                    column,
                    seen.two_way_date,
                    "could be more than one date; set data.events.date_format "
                    f"(--date-format) to a format such as {formats}, with %H:%M for a time",
                )
            return partial(_date, order=orders[0])
        likeliest = max(seen.misfits, key=lambda reading: seen.fitting[reading])
        if ordering:
            kind = "a number or a date"
            fix = "data.events.date_format (--date-format)"
        else:
            kind = "a number"
            fix = f"data.events.types.{column}=category"
        fault = f"is not {kind} like the others; mend it, or set {fix}"
        raise self._fault(column, seen.misfits[likeliest], fault)

    def _mark(self, column: str) -> str:
        """Return the column's decimal mark, or else the one that the file's other columns show."""
        seen = self._seen.get(column, _Seen())
        marks = seen.fits(self._marks)
        if len(marks) == 1 or not seen.two_way_number:
            return marks[0]
        by_column = (other.fits(self._marks) for other in self._seen.values())
        shown = {fits[0] for fits in by_column if len(fits) == 1}
        if len(shown) == 1:
            return shown.pop()
        # Beside 950, a 1.200 may well be from a land of decimal commas.
        delimiter = self.table.delimiter
        if not seen.comma and (delimiter == "," or (delimiter != ";" and not seen.bare)):
            return "."
        raise self._fault(
            column,
            seen.two_way_number,
            "may have a decimal mark or a thousands mark; set data.events.decimal (--decimal) to "
            "'.' or ','",
        )

    def _fault(self, column: str, cell: Cell, fault: str) -> UserError:
        return UserError(
            f"{self.table.place} {cell.line}: {cell.text[:40]!r} in the column {column!r} {fault}"
        )


def _date(cell: str, order: str) -> Decimal | None:
    """Read a date. Beside a given format, one that begins with its year reads as it always does."""
    date = read_date(cell, order) if order not in ORDERS or not _INTEGER.fullmatch(cell) else None
    if date is None and order not in ORDERS and re.match(r"\d{4}-", cell):
        return read_date(cell, "ymd")
    return date

"""Dates as people write them, as seconds since 1970. One without a time zone counts as UTC."""

import re
import warnings
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from dateutil import parser

# The orders that a date of three numbers may have, and how to ask for each.
ORDERS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%y-%m-%d"}

_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_WEEKDAY = r"(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+)?"
_NUMBERS = re.compile(
    _WEEKDAY + r"(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})\.?(?:[ T,]+(.*))?", re.ASCII
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 3)


def read_date(cell: str, order: str) -> Decimal | None:
    """Read a date. `order` is one of `ORDERS`, or a format for `strptime`."""
    try:
        date = _read(cell, order) if order in ORDERS else datetime.strptime(cell, order)
        since = (date if date.tzinfo else date.replace(tzinfo=UTC)) - _EPOCH
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        return None
    return Decimal(since // timedelta(microseconds=1)).scaleb(-6)


def depends_on_order(cell: str) -> bool:
    found = _NUMBERS.fullmatch(cell)
    return bool(found and len(found[1]) < 4)


def _read(cell: str, order: str) -> datetime:
    if found := _NUMBERS.fullmatch(cell):
        first, separator, second, third, time = found.groups()
        order = "ymd" if len(first) == 4 else order
        # Dots go with the day first, and a short year comes first only with dashes.
        unusual = (separator == "." and order != "dmy") or (order == "ymd" and separator != "-")
        if len(first) < 4 and unusual:
            raise ValueError(cell)
        parts = dict(zip(order, (first, second, third), strict=True))
        year = int(parts["y"]) if len(parts["y"]) > 2 else (int(parts["y"]) - 69) % 100 + 1969
        if len(parts["y"]) not in (2, 4):
            raise ValueError(cell)
        day = datetime(year, int(parts["m"]), int(parts["d"]))
        cell = f"{day.date()} {time or ''}".strip()
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        if not (found or _MONTH.search(cell)):  # dateutil would guess its order, cell by cell
            raise
        with warnings.catch_warnings(action="error"):
            one, other = (parser.parse(cell, default=default) for default in _DEFAULTS)
    if one != other:  # it lacks a year, a month or a day
        raise ValueError(cell)
    return one

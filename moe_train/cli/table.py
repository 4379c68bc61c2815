"""Prints results as plain columns or as JSON."""

import json

from moe_train.tracking.notices import printable


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(printable("  ".join(cells).rstrip()))


def print_json(value: object) -> None:
    """Print a value as strict JSON, in which NaN and infinity become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)))

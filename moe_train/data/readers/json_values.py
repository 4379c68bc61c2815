"""JSON from users' rows, refused before it can fill the memory."""

import json
import re
from itertools import islice
from typing import Any

from moe_train import limits
from moe_train.errors import UserError

_SEPARATOR = re.compile(r'(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+"?)*+(?:[\[{,]|\Z)', re.DOTALL)


def check_values(text: str, place: str) -> None:
    """An empty object is 3 characters in a file and 70 bytes in memory."""
    if len(text) <= limits.ROW_VALUES or sum(map(text.count, "[{,")) <= limits.ROW_VALUES:
        return
    if next(islice(_SEPARATOR.finditer(text), limits.ROW_VALUES + 1, None), None):
        raise too_many_values(place)


def too_many_values(place: str) -> UserError:
    return UserError(
        f"{place}: a row has over {limits.ROW_VALUES:,} values; split it, or remove the fields "
        "that are not needed"
    )


def parsed(cell: Any, what: str, place: str) -> Any:
    """A table's cell holds a list or an object as JSON. Any other cell is returned as it is."""
    if not isinstance(cell, str):
        return cell
    check_values(cell, place)
    try:
        return json.loads(cell.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: {what} must be JSON; got {cell!r:.60}") from error


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column all the fields that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value

"""JSON from users' rows, refused before it can fill the memory."""

import ast
import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from moe_train import limits
from moe_train.errors import UserError

_SEPARATOR = re.compile(r'(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+"?)*+(?:[\[{,]|\Z)', re.DOTALL)
# What a repr spells otherwise than JSON. NumPy's has no commas between the items of a list.
_PYTHON = re.compile(
    r"""(['"])(?:(?!\1)[^\\]|\\[\\'"nrtxuU])*+(\1)?|True|False|None|(?<=\})\s+(?=\{)"""
)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def check_values(text: str, place: str) -> None:
    """Refuse a row of too many values. An empty object is 3 characters, but 70 bytes in memory."""
    if len(text) <= limits.ROW_VALUES or sum(map(text.count, "[{,")) <= limits.ROW_VALUES:
        return
    if next(islice(_SEPARATOR.finditer(text), limits.ROW_VALUES + 1, None), None):
        raise too_many_values(place)


def too_many_values(place: str) -> UserError:
    return UserError(
        f"{place}: a row has over {limits.ROW_VALUES:,} values; split it, or remove the fields "
        "that are not needed"
    )


def is_filled(cell: Any) -> bool:
    return cell not in (None, "", [])


def decoded(cell: Any, place: str) -> Any:
    """Decode a list or an object that a table has as JSON or as pandas writes it.

    Keep any other cell.
    """
    if not isinstance(cell, str):
        return cell
    check_values(cell, place)
    with suppress(ValueError, RecursionError):
        return json.loads(cell.strip() or "null")
    if len(cell) <= limits.CHAT_CHARS:
        with suppress(ValueError, SyntaxError, RecursionError):
            return json.loads(_PYTHON.sub(_as_json, cell))
    return cell


def parsed(cell: Any, what: str, place: str) -> Any:
    """Decode a cell as `decoded` does, and refuse one that is plain text."""
    if isinstance(value := decoded(cell, place), str) and value is cell:
        raise UserError(f"{place}: {what} must be JSON; got {cell!r:.60}")
    return value


def _as_json(found: re.Match[str]) -> str:
    if not found[1]:
        return _CONSTANTS.get(found[0], ",")
    is_plain = found[2] and "\\" not in found[0]
    return json.dumps(found[0][1:-1] if is_plain else ast.literal_eval(found[0]))


def without_nulls(value: Any) -> Any:
    """Drop null fields.

    Arrow gives every object in a column all the fields that any of them has.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value

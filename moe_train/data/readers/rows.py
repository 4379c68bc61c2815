"""Finds the text or the conversation in a row of structured data."""

from collections.abc import Iterable
from typing import Any

from moe_train import limits
from moe_train.data.readers.conversations import FORMS, Conversation, read_conversation
from moe_train.data.readers.streams import too_long
from moe_train.errors import UserError

Row = str | Conversation

_TOOLS = "tools"


def match_field(names: Iterable[str], field: str) -> str | None:
    """`field` itself, or the only name that differs from it in case or surrounding spaces."""
    names = list(names)
    if field in names:
        return field
    alike = [name for name in names if name.strip().casefold() == field.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def find_fields(names: Iterable[str], field: str) -> list[str]:
    """Those that a row's document may come from: `field`, a conversation's, and its tools."""
    names = list(names)
    forms = ([match_field(names, key) for key in form] for form in [(field,), *FORMS])
    found = [name for form in forms if None not in form for name in form]
    if found:
        found.append(match_field(names, _TOOLS))
    return [name for name in dict.fromkeys(found) if name]


def require_fields(names: Iterable[str], field: str, place: str) -> list[str]:
    names = list(names)
    if not (found := find_fields(names, field)):
        listed = ", ".join(repr(name[:40]) for name in names) or "none"
        raise UserError(
            f"{place}: no field {field!r}; the fields found are {listed}. Set data.text_field to "
            "the one that holds the text. A chat row has messages, conversations, or prompt and "
            "completion"
        )
    for name in found:
        if names.count(name) > 1:
            raise UserError(f"{place}: more than one column is named {name!r}; rename the others")
    return found


def read_row(row: Any, field: str, place: str) -> Row:
    """An object's text or, if it has none, its conversation. A bare string is text too."""
    if not isinstance(row, dict | str):
        raise UserError(f"{place}: a row must be an object or a string, not {_describe(row)}")
    if isinstance(row, str):
        return cell_text(row, field, place)
    if isinstance(text := row.get(field), str) and text and (field,) not in FORMS:
        return cell_text(text, field, place)
    require_fields(row, field, place)
    for form in [(field,), *FORMS]:
        names = [match_field(row, key) for key in form]
        cells = [row.get(name) for name in names]
        if None in names or all(cell in (None, "") for cell in cells):
            continue
        if form in FORMS or _holds_turns(cells[0]):
            return read_conversation(cells, row.get(match_field(row, _TOOLS)), place)
        return cell_text(cells[0], field, place)
    return ""


def _holds_turns(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(turn, dict) for turn in cell)


def cell_text(cell: Any, field: str, place: str) -> str:
    """A field's value as text with `\\n` line endings. A null is empty text."""
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise UserError(
            f"{place}: the field {field!r} holds {_describe(cell)}, not text; "
            "mend the row, or set data.text_field to another field"
        )
    if len(cell) > limits.ROW_CHARS:
        raise too_long(place)
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        half = ascii(cell[error.start])
        raise UserError(f"{place}: {half} is half of a surrogate pair; remove it") from error
    return cell.replace("\r\n", "\n").replace("\r", "\n")


def _describe(value: Any) -> str:
    return f"the {type(value).__name__} {value!r:.40}"

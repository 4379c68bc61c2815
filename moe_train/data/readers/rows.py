"""Finds the text in a row of structured data."""

from collections.abc import Iterable
from typing import Any

from moe_train.errors import UserError


def match_field(names: Iterable[str], field: str) -> str | None:
    """`field` itself, or the only name that differs from it in case or surrounding spaces."""
    names = list(names)
    if field in names:
        return field
    alike = [name for name in names if name.strip().casefold() == field.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def require_field(names: Iterable[str], field: str, place: str) -> str:
    names = list(names)
    if (name := match_field(names, field)) is None:
        raise missing_field(names, field, place)
    if names.count(name) > 1:
        raise UserError(f"{place}: more than one column is named {name!r}; rename the others")
    return name


def missing_field(names: Iterable[str], field: str, place: str) -> UserError:
    found = ", ".join(repr(name[:40]) for name in names) or "none"
    return UserError(
        f"{place}: no field {field!r}; the fields found are {found}. "
        "Set data.text_field to the one that holds the text"
    )


def row_text(row: Any, field: str, place: str) -> str:
    """The text of a JSON value: an object's field, or a bare string."""
    if isinstance(row, dict):
        return cell_text(row[require_field(row, field, place)], field, place)
    if not isinstance(row, str):
        raise UserError(f"{place}: a row must be an object or a string, not {_describe(row)}")
    return cell_text(row, field, place)


def cell_text(cell: Any, field: str, place: str) -> str:
    """A field's value as text with `\\n` line endings. A null is empty text."""
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise UserError(
            f"{place}: the field {field!r} holds {_describe(cell)}, not text; "
            "mend the row, or set data.text_field to another field"
        )
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        half = ascii(cell[error.start])
        raise UserError(f"{place}: {half} is half of a surrogate pair; remove it") from error
    return cell.replace("\r\n", "\n").replace("\r", "\n")


def _describe(value: Any) -> str:
    return f"the {type(value).__name__} {value!r:.40}"

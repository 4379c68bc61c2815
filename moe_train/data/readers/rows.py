"""Finds the text, the conversation or the token ids in a row of structured data."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from moe_train import limits
from moe_train.data.readers import conversations, token_rows, turns
from moe_train.data.readers.conversations import FORMS, Cells, ChatRow, Conversation, is_filled
from moe_train.data.readers.streams import too_long
from moe_train.data.readers.tally import Tally
from moe_train.data.readers.token_rows import Tokens, read_tokens
from moe_train.errors import UserError

Row = str | Conversation | Tokens
Records = Iterator[tuple[Any, str]]  # each row as its format gives it, and where it stands

_TEXT = ""  # our name for the column that `data.text_field` names
_COLUMNS = conversations.COLUMNS | token_rows.COLUMNS
_NEEDED = [*(form.columns for form in FORMS), ("input_ids",)]


def match_field(names: Iterable[str], field: str) -> str | None:
    """`field` itself, or the only name that differs from it in case or surrounding spaces."""
    names = list(names)
    if field in names:
        return field
    alike = [name for name in names if name.strip().casefold() == field.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


class RowReader:
    """Reads one source's rows, and keeps a tally of them."""

    def __init__(self, field: str, renaming: Mapping[str, str | None] = {}) -> None:
        self.field, self.tally = field, Tally()
        self._renaming = {name.strip().lower(): ours for name, ours in renaming.items()}
        self._columns = lru_cache(self._find_columns)
        for name, ours in renaming.items():
            if ours not in {*_COLUMNS, *turns.ROLES, *turns.FIELDS, field, None}:
                raise UserError(
                    f"data.rename.{name} is {ours!r}, which is no column, field or role that "
                    "moe-train reads; use one such as prompt, completion, content or assistant"
                )

    def wanted(self, names: Iterable[str]) -> list[str]:
        """The columns that a row's document may come from."""
        return list(dict.fromkeys(self._columns(tuple(names)).values()))

    def has_text(self, names: Iterable[str]) -> bool:
        return _TEXT in self._columns(tuple(names))

    def select(self, names: list[str], place: str) -> list[str]:
        """Of a table's columns, those to read. The others count as unused."""
        wanted = self.wanted(names)
        if not wanted:
            raise self._lacking(names, place)
        for name in wanted:
            if names.count(name) > 1:
                raise UserError(
                    f"{place}: more than one column is named {name!r}; rename the others"
                )
        self.tally.leave_unused(name for name in names if name not in wanted and name.strip())
        return wanted

    def read(self, records: Records) -> Iterator[Row]:
        for record, place in records:
            if isinstance(record, str):
                self.tally.forms["text"] += 1
                yield cell_text(record, self.field, place)
            elif not isinstance(record, dict):
                raise UserError(
                    f"{place}: a row must be an object or a string, not {_describe(record)}"
                )
            elif (row := self._read(record, place)) is not None:
                yield row
            else:
                self.tally.remarks["row(s) are marked as not to be learnt, and are left out"] += 1

    def _read(self, record: dict[str, Any], place: str) -> Row | None:
        if not (columns := self._columns(tuple(record))):
            raise self._lacking(list(record), place)
        cells = {ours: record[theirs] for ours, theirs in columns.items()}
        row = self._take(cells, place)
        used = {theirs for ours, theirs in columns.items() if ours not in cells}
        self.tally.leave_unused(k for k, v in record.items() if k not in used and is_filled(v))
        return row

    def _take(self, cells: Cells, place: str) -> Row | None:
        """Text comes before any other form. The cells that are used are taken out of the row."""
        forms = FORMS
        if is_filled(text := cells.pop(_TEXT, None)):
            forms = tuple(form for form in FORMS if form.turns is ChatRow.whole)
            if not (_holds_turns(text) or any(form.columns == (self.field,) for form in forms)):
                self.tally.forms["text"] += 1
                return cell_text(text, self.field, place)
            cells["messages"] = text
        for form in forms:
            own = [cells[name] for name in form.columns if name in cells]
            if len(own) == len(form.columns) and any(map(is_filled, own)):
                self.tally.forms[form.name] += 1
                return ChatRow(cells, self._renaming, place).read(form)
        if is_filled(cells.get("input_ids")):
            self.tally.forms["token ids"] += 1
            return read_tokens(cells, place)
        return ""

    def _find_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """Each one's name in the file, by our name for it. Empty if they make up no form."""
        renamed = {name: self._renaming.get(name.strip().lower(), "") for name in names}
        kept = [name for name, ours in renamed.items() if ours not in {None, self.field, *_COLUMNS}]
        given = {ours: name for name, ours in renamed.items() if ours}
        found = {ours: given.get(ours) or match_field(kept, ours) for ours in sorted(_COLUMNS)}
        if not any(all(found[name] for name in needed) for needed in _NEEDED):
            found = {}
        found[_TEXT] = given.get(self.field) or match_field(kept, self.field)
        return {ours: name for ours, name in found.items() if name}

    def _lacking(self, names: list[str], place: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in names[:40]) or "none"
        return UserError(
            f"{place}: no field {self.field!r}; the fields found are {listed}. Set "
            "data.text_field to the one that holds the text. A chat row has messages, "
            "conversations, prompt and completion, instruction and output, or chosen; map other "
            "names as in data.rename.answer=completion"
        )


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

"""Finds the text, the conversation or the token ids in a row of structured data."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from moe_train import limits
from moe_train.data.readers import chat_forms, token_rows, turns
from moe_train.data.readers.chat_forms import FORMS, ChatForm, ListRow
from moe_train.data.readers.chat_rows import LISTS, Cells
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.json_values import decoded, is_filled
from moe_train.data.readers.marks import MARKS, MarkCheck, forbidding, number_in, truth
from moe_train.data.readers.preferences import is_pair
from moe_train.data.readers.streams import too_long
from moe_train.data.readers.tally import Tally
from moe_train.data.readers.token_rows import Tokens, read_tokens
from moe_train.errors import UserError

Row = str | Conversation | Tokens
Records = Iterator[tuple[Any, str]]  # each row as its format gives it, and where it stands

ANSWER = "answer"  # the column that a sampled completion is compared with
TEXT = ""  # our name for the column that `data.text_field` names
_COLUMNS = chat_forms.COLUMNS | token_rows.COLUMNS
_TARGETS = {*_COLUMNS, ANSWER, *turns.ROLES, *turns.FIELDS, turns.ARGUMENTS[0], None}
_TOKEN_IDS = "token ids"
_NEEDED = [*(form.columns for form in FORMS), ("input_ids",)]


def match_field(names: Iterable[str], field: str) -> str | None:
    """Return `field` itself, or the only name that differs from it in case or outer spaces."""
    names = list(names)
    if field in names:
        return field
    alike = [name for name in names if name.strip().casefold() == field.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


class _Renaming(dict[str, str | None]):
    """It notes which of its names the rows have."""

    def __init__(self, renaming: Mapping[str, str | None]) -> None:
        super().__init__({name.strip().lower(): ours for name, ours in renaming.items()})
        self.found: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        if name in self:
            self.found.add(name)
        return super().get(name, default)


class RowReader:
    """Reads one source's rows, and keeps a tally of them."""

    def __init__(
        self, field: str, renaming: Mapping[str, str | None] = {}, pairs: bool = False
    ) -> None:
        """With `pairs`, a preference pair keeps its rejected answer."""
        self.field = field
        self.tally = Tally()
        self._pairs = pairs
        self._renaming = _Renaming(renaming)
        self._turns = turns.TurnReader(self._renaming, self.tally)
        self._mark_check = MarkCheck(may_be_empty=False)
        self._text_spells_turns: bool | None = None  # as the first row with a text shows
        self._columns = lru_cache(self._find_columns)
        for name, ours in renaming.items():
            if ours not in {*_TARGETS, field}:
                raise UserError(
                    f"data.rename.{name} is {ours!r}, which is no column, field or role that "
                    "moe-train reads; use one such as prompt, completion, content or assistant"
                )

    def renamed(self) -> list[str]:
        """Return the names of the renaming, in lower case, that its rows have had so far."""
        return sorted(self._renaming.found)

    def wanted(self, names: Iterable[str]) -> list[str]:
        """Return the columns that a row's document may come from."""
        return list(dict.fromkeys(self._columns(tuple(names)).values()))

    def has_text(self, names: Iterable[str]) -> bool:
        return TEXT in self._columns(tuple(names))

    def select(self, names: list[str], place: str) -> list[str]:
        """Return the columns of a table that are to be read. The others count as unused."""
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
                raise not_a_row(record, place)
            else:
                yield from self._read(record, place)

    def _read(self, record: dict[str, Any], place: str) -> Sequence[Row]:
        if not (columns := self._columns(tuple(record))):
            raise self._lacking(list(record), place)
        cells = {ours: record[theirs] for ours, theirs in columns.items()}
        rows = self._take(cells, columns, place)
        used = {theirs for ours, theirs in columns.items() if ours not in cells}
        fields = record | {name: cell for name, cell in cells.items() if name not in columns}
        if rows:
            self.tally.leave_unused(k for k, v in fields.items() if k not in used and is_filled(v))
        return rows

    def _form_or_text(self, cells: Cells, place: str) -> tuple[ChatForm | None, Any]:
        """Return the form of the row's conversation, or else its text. It may have neither."""
        text = cells.get(TEXT)
        if not is_filled(text):
            form = _form_of(cells, FORMS)
        elif self.field == "text" and (form := self._form_beside_text(cells, place)):
            text = None
        elif listed := self._turns_in(text, place):
            del cells[TEXT]
            cells["messages"] = listed
            text = None
            form = _form_of(cells, [form for form in FORMS if form.row_class is ListRow])
        else:
            form = None
            if self.field == "text" and token_rows.says_more_than_text(cells, place):
                text = None
        return form, text

    def _take(self, cells: Cells, columns: dict[str, str], place: str) -> Sequence[Row]:
        """Return the row's documents, if any, and take the cells that are used out of it."""
        form, text = self._form_or_text(cells, place)
        name = form.name if form else _TOKEN_IDS if is_filled(cells.get("input_ids")) else None
        if is_filled(text):
            del cells[TEXT]
            name = "text"
        if name is None:
            if truth(cells.get("chosen")) is not None and TEXT not in columns:
                raise UserError(
                    f"{place}: chosen is {cells['chosen']!r:.40}, which may be a mark or an "
                    "answer; map the column that holds the answer, be it chosen or another, as in "
                    "data.rename.response=completion"
                )
            return [""]
        self.tally.forms[name.removesuffix(", chosen answer") if self._pairs else name] += 1
        if not self._take_marks(cells, columns, name if form is None else None, place):
            return []
        if form:
            chat = form.row_class(cells, self._turns, self.tally, place, self._pairs).read()
            return [chat] if chat else []
        return [cell_text(text, self.field, place)] if name == "text" else read_tokens(cells, place)

    def _form_beside_text(self, cells: Cells, place: str) -> ChatForm | None:
        """Find a whole conversation, which comes before the text that is usually its rendering."""

        def is_whole(name: str) -> bool:
            cell = cells.get(name)
            if name in LISTS:  # which might be a count, or a thread's name
                return _holds_turns(decoded(cell, place))
            return is_filled(cell)

        return _form_of(cells, (form for form in FORMS if all(map(is_whole, form.columns))))

    def _turns_in(self, text: Any, place: str) -> Any:
        """Return the conversation in the column that `data.text_field` names, if it holds one."""
        if _holds_turns(text) or self.field in LISTS:
            return text
        if not isinstance(text, str):
            return None
        if self.field != "text":
            return self._turns.spelt_in(text, place)
        # A document in a corpus of code may spell out turns too, so the first row decides.
        if self._text_spells_turns is None:
            self._text_spells_turns = turns.looks_like_turns(text)
        return self._turns.spelt_in(text, place) if self._text_spells_turns else None

    def _take_marks(
        self, cells: Cells, columns: dict[str, str], plain_form: str | None, place: str
    ) -> bool:
        """Return whether to learn the row.

        `plain_form` is its form, unless it is a conversation.
        """
        names = cells.keys() & MARKS.keys() - ({"chosen"} if is_pair(cells) else set())
        if "label" in names and truth(label := cells["label"]) is False:
            is_number = number_in(label) is not None
            if is_number != bool(plain_form):
                raise UserError(
                    f"{place}: label is {label}, which may be a class or mark a bad example; set "
                    "data.rename.label=null to learn such rows, or data.rename.label=train not to"
                )
        marks = {}
        for name in sorted(names):
            if isinstance(decoded(cells[name], place), list):  # a mark for each turn or token
                if plain_form == _TOKEN_IDS and name not in token_rows.COLUMNS:
                    token_rows.check_unread_list(cells, name, columns[name], place)
            elif not (plain_form and name == "label"):  # which is then a class
                self._mark_check.check(name, cells[name], place, columns[name])
                if truth(cells[name]) is not None:
                    marks[name] = cells.pop(name)
        if against := forbidding(marks):
            self.tally.remarks[
                "row(s) are marked as not to be learnt, and are left out; "
                f"data.rename.{columns[against[0]].strip()}=null ignores the mark"
            ] += 1
        return not against

    def _find_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """Map our name for each column to the file's. Return nothing if they make up no form."""
        found = self._known_columns(names)
        if text := found.get(TEXT):
            found = {o: name for o, name in found.items() if not (o in MARKS and name == text)}
        if any(all(name in found for name in needed) for needed in _NEEDED):
            return found
        return {o: name for o, name in found.items() if o == TEXT or o in MARKS} if text else {}

    def _known_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        renamed = {name: self._renaming.get(name.strip().lower(), "") for name in names}
        kept = [name for name, ours in renamed.items() if ours not in {None, self.field, *_COLUMNS}]
        given = {ours: name for name, ours in renamed.items() if ours}
        spaced = {"_".join(words): name for name in kept if len(words := name.lower().split()) > 1}
        found = {
            ours: given.get(ours) or match_field(kept, ours) or spaced.get(ours)
            for ours in sorted(_COLUMNS)
        }
        for ours, pattern in chat_forms.ALIASES.items():
            aliases = (name for name in kept if re.fullmatch(pattern, name.strip(), re.IGNORECASE))
            found[ours] = found[ours] or next(aliases, None)
        found[TEXT] = given.get(self.field) or match_field(kept, self.field)
        return {ours: name for ours, name in found.items() if name}

    def _lacking(self, names: list[str], place: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in names[:40]) or "none"
        found = self._known_columns(tuple(names))
        advice = (
            "A chat row has messages, conversations, prompt and completion, instruction and "
            "output, or chosen; map other names as in data.rename.question=prompt "
            "data.rename.answer=completion"
        )
        for needed in _NEEDED:
            if has := [name for name in needed if name in found]:
                missing = next(name for name in needed if name not in found)
                others = [name.strip()[:40] for name in names if name != found[has[0]]]
                advice = (
                    f"As a chat row, it has its {has[0]} but the {missing} is missing; map it with "
                    f"data.rename.{others[0] if len(others) == 1 else 'FIELD'}={missing}"
                )
                break
        return UserError(
            f"{place}: no field {self.field!r}; the fields found are {listed}. Set "
            f"data.text_field to the one that holds the text. {advice}"
        )


def _form_of(cells: Cells, forms: Iterable[ChatForm]) -> ChatForm | None:
    for form in forms:
        if all(name in cells for name in form.columns):
            is_mark = form.columns == ("chosen",) and not is_pair(cells)
            if not is_mark and any(is_filled(cells[name]) for name in form.columns):
                return form
    return None


def _holds_turns(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(turn, dict) for turn in cell)


def cell_text(cell: Any, field: str, place: str) -> str:
    """Return a field's value as text with `\\n` line endings. A null is empty text."""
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


def not_a_row(record: Any, place: str) -> UserError:
    return UserError(f"{place}: a row must be an object or a string, not {_describe(record)}")


def _describe(value: Any) -> str:
    return f"the {type(value).__name__} {value!r:.40}"

"""Rows of JSON Lines and of JSON arrays, read as a stream."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from moe_train import limits
from moe_train.data.readers.rows import Row, read_row
from moe_train.data.readers.streams import lines_of, too_long
from moe_train.errors import UserError

_READ_CHARS = 2**16
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")


def read_json_lines(text: TextIO, path: Path, field: str) -> Iterator[Row]:
    for number, line in enumerate(lines_of(text, path), 1):
        # Concatenated files leave byte-order marks inside.
        if line := line.lstrip("\ufeff").strip():
            place = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _broken(place, error) from error
            yield read_row(row, field, place)


def read_json(text: TextIO, path: Path, field: str) -> Iterator[Row]:
    """Arrays of rows, or rows one after another, however they are laid out over lines."""
    cursor = _Cursor(text, path)
    while cursor.peek():
        if not cursor.accept("["):
            yield cursor.row(field)
            continue
        while not cursor.accept("]"):
            yield cursor.row(field)
            if not cursor.accept(",") and cursor.peek() != "]":
                raise _broken(cursor.place(), "expected ',' or ']' after a row")


def _broken(place: str, error: Exception | str) -> UserError:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return UserError(f"{place}: broken JSON ({reason}); mend or remove the row")


class _Cursor:
    """A position in JSON text of which only the current row is held in memory."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._path = text, path
        self._decoder = json.JSONDecoder()
        self._buffer, self._at, self._line = "", 0, 1

    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def accept(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def row(self, field: str) -> Row:
        self.peek()
        place = self.place()
        return read_row(self._value(), field, place)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # Only a fault at the very end of the buffer may be a row that is cut short.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise _broken(self.place(), error) from error
            except (ValueError, RecursionError) as error:
                raise _broken(self.place(), error) from error
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if len(self._buffer) - self._at > limits.ROW_CHARS:
            raise too_long(self.place())
        # Doubling keeps the retries on one long row linear in its length.
        more = self._text.read(max(_READ_CHARS, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

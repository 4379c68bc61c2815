"""Finds where a template has put each piece of a conversation.

The conversation is rendered a second time with a mark before and after each piece. The marks are
digits, which pass through any escaping.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate, count
from typing import Any, Literal, NamedTuple

from moe_train.data.chat.template import Chat
from moe_train.data.readers.turns import REASONING, Message

# Templates trim a text and look for tags at its ends, so the marks go inside those.
_TAGS = re.compile(r"(?:\s+|</?\w+>)*+")
_TAGS_REVERSED = re.compile(r"(?:\s+|>\w+/?<)*+")
_WORD = re.compile(r"\w+|\s+|.")


class Piece(NamedTuple):
    turn: int  # -1 for a tool's definition
    kind: Literal["content", "reasoning", "call", "tool"]
    text: str  # of a call or a tool, its name


class Place(NamedTuple):
    start: int
    end: int
    piece: int
    whole: bool  # if not, the template has dropped its start, and `start` is its end


def unused_digits(text: str) -> str:
    """Return digits that the text lacks, and of which no two copies can overlap."""
    return next(digits for n in count(9) if (digits := f"7{'1' * n}3") not in text)


class Marked:
    def __init__(self, chat: Chat, digits: str) -> None:
        self.pieces: list[Piece] = []
        self._digits = digits
        self._mark = re.compile(rf"{digits}(\d{{7}})([01])")
        messages = [self._message(number, message) for number, message in enumerate(chat.messages)]
        tools = chat.tools and [self._named(tool, -1, "tool") for tool in chat.tools]
        self.chat = Chat(messages, tools, chat.options)

    def places(self, marked: str, text: str) -> list[Place]:
        """Find the pieces in `text`, in order, from its marked copy.

        Each may have several places, or none.
        """
        parts = self._mark.split(marked)
        ends = list(accumulate(map(len, parts[::3])))[:-1]
        bare = "".join(parts[::3])
        moved = ends if bare == text else list(_aligned(ends, bare, text))
        places: list[Place] = []
        opened: dict[int, int] = {}
        for at, piece, closes in zip(moved, map(int, parts[1::3]), parts[2::3], strict=True):
            if at is not None and closes == "0":
                opened[piece] = at
            elif at is not None:
                whole = piece in opened
                places.append(Place(opened.pop(piece, at), at, piece, whole))
        return places

    def before_next(self, marked: str, piece: int) -> tuple[str, bool] | None:
        """Return the text from a piece's end to the next piece, and whether there is none."""
        head, found, rest = marked.partition(self._end(piece))
        if not found:
            return None
        shown = {piece, *(int(mark[1]) for mark in self._mark.finditer(head))}
        following = next((m for m in self._mark.finditer(rest) if int(m[1]) not in shown), None)
        return self._mark.sub("", rest[: following and following.start()]), not following

    def after_last(self, marked: str, piece: int) -> str | None:
        """Return the text from the end of a piece's last copy on."""
        _, found, rest = marked.rpartition(self._end(piece))
        return self._mark.sub("", rest) if found else None

    def _end(self, piece: int) -> str:
        return f"{self._digits}{piece:07}1"

    def _message(self, number: int, message: Message) -> Message:
        marked = dict(message)
        calls = message.get("tool_calls")
        for key in REASONING:
            if isinstance(thought := message.get(key), str) and thought.strip():
                first = next(other for other in REASONING if message.get(other) == thought)
                reasoning = Piece(number, "reasoning", thought)
                marked[key] = self._around(reasoning) if key == first else marked[first]
        if (text := text_of(message)).strip() or not calls:
            text = self._around(Piece(number, "content", text))
            marked["content"] = text if isinstance(message["content"], str) else as_parts(text)
        if calls:
            marked["tool_calls"] = [self._named(call, number, "call") for call in calls]
        return marked

    def _named(self, entry: Message, turn: int, kind: Literal["call", "tool"]) -> Message:
        """Find a call's or a tool's name, which is in `function`, beside it, or in both places."""
        function = function_of(entry)
        if not isinstance(name := function.get("name"), str):
            return entry
        marked = {"name": self._around(Piece(turn, kind, name))}
        inner = {} if function is entry else {"function": function | marked}
        return entry | inner | (marked if "name" in entry else {})

    def _around(self, piece: Piece) -> str:
        text = piece.text
        number = len(self.pieces)
        self.pieces.append(piece)
        start, end = _matched(_TAGS, text), len(text) - _matched(_TAGS_REVERSED, text[::-1])
        if start >= end:
            start = end = len(text.rstrip())
        opening = f"{self._digits}{number:07}0"
        return f"{text[:start]}{opening}{text[start:end]}{self._end(number)}{text[end:]}"


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else str(content[0]["text"])


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def function_of(entry: Message) -> dict[str, Any]:
    function = entry.get("function")
    return function if isinstance(function, dict) else entry


def shared_start(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _matched(pattern: re.Pattern[str], text: str) -> int:
    return found.end() if (found := pattern.match(text)) else 0


def _aligned(positions: list[int], source: str, target: str) -> Iterator[int | None]:
    """Align texts that the marks have made differ. A place inside added text gets None."""
    head = shared_start(source, target)
    tail = shared_start(source[head:][::-1], target[head:][::-1])
    words = [_WORD.findall(text[head : len(text) - tail]) for text in (source, target)]
    ours, theirs = (list(accumulate(map(len, side), initial=head)) for side in words)
    matches = SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
    blocks = [(0, head, 0), *((ours[a], ours[a + size], theirs[b]) for a, b, size in matches)]
    blocks.append((len(source) - tail, len(source), len(target) - tail))
    for at in positions:
        number = bisect_right(blocks, at, key=lambda block: block[0]) - 1
        start, end, there = blocks[number]
        if not source[end:at].strip():
            yield there + min(at, end) - start
        else:
            start, _, there = blocks[number + 1]
            yield None if source[at:start].strip() else there

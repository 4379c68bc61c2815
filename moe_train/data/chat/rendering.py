"""Renders a conversation whole, or says what the template would lose of it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from moe_train.data.chat.pieces import Marked, Piece, function_of, text_of
from moe_train.data.chat.template import Chat, ChatTemplate, Unrenderable
from moe_train.data.readers.json_values import is_filled
from moe_train.data.readers.marks import MARKS
from moe_train.data.readers.turns import REASONING, Message

_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *REASONING, *MARKS}
_DROPS = "conversation(s) lose {}, which the chat template leaves out by design"


class Rendering:
    def __init__(self, template: ChatTemplate, chat: Chat, digits: str, prompting: bool) -> None:
        self.chat = chat
        self.marked = Marked(chat, digits)
        self.text = template.render(chat, prompting)
        self.marked_text = template.render(self.marked.chat, prompting)
        self.places = self.marked.places(self.marked_text, self.text)
        # By turn, each piece's first place.
        self.shown: dict[int, dict[int, int]] = defaultdict(dict)
        for index, place in enumerate(self.places):
            self.shown[self.turn_at(index)].setdefault(place.piece, index)
        self.remarks = {*self._check_pieces(), *self._check_fields(template, prompting)}
        self._check_arguments()

    def turn_at(self, index: int) -> int:
        return self.marked.pieces[self.places[index].piece].turn

    def _check_pieces(self) -> Iterator[str]:
        for number, piece in enumerate(self.marked.pieces):
            index = self.shown[piece.turn].get(number)
            if piece.turn < 0 or self.chat.messages[piece.turn]["role"] != "assistant":
                if (index is None or not self.places[index].whole) and not self._needless(piece):
                    raise self._missing(number)
            elif piece.kind == "reasoning":
                yield from [_DROPS.format("reasoning")] * (index is None)
            elif index is not None:
                yield from [_DROPS.format("reasoning")] * self._is_shortened(piece)
            elif piece.kind == "content" and self.chat.messages[piece.turn].get("tool_calls"):
                yield _DROPS.format("the words beside a call")
            elif piece.text.strip():
                raise self._missing(number)

    def _needless(self, piece: Piece) -> bool:
        """Return whether it is an empty text, or a tool that the system turn describes."""
        first = self.chat.messages[0]
        described = first["role"] != "assistant" and piece.text in text_of(first)
        return not piece.text.strip() or (piece.kind == "tool" and described)

    def _missing(self, number: int) -> Unrenderable:
        piece = self.marked.pieces[number]
        if piece.kind == "tool":
            what = f"its tool {piece.text!r:.40} (data.rename.tools=null ignores a row's tools)"
        elif piece.kind == "call":
            what = f"its call of {piece.text!r:.40}"
        else:
            what = f"its {self.chat.messages[piece.turn]['role']} turn {piece.text!r:.40}"
        return Unrenderable(f"the chat template leaves out {what}", number)

    def _is_shortened(self, piece: Piece) -> bool:
        text = self._around(piece.turn)
        if any(form in text for form in _spellings(piece.text.strip())):
            return False
        words = re.findall(r"\w+", re.sub(r"</?\w+>", " ", piece.text))
        return not set(words) <= set(re.findall(r"\w+", text))

    def _around(self, turn: int) -> str:
        """Return the text from the piece before a turn's own to the one after them."""
        indices = self.shown[turn].values()
        first, last = min(indices), max(indices)
        while last + 1 < len(self.places) and self.turn_at(last + 1) == turn:
            last += 1
        start = self.places[first - 1].end if first else 0
        return self.text[
            start : self.places[last + 1].start if last + 1 < len(self.places) else None
        ]

    def _check_arguments(self) -> None:
        for turn, message in enumerate(self.chat.messages):
            calls = message.get("tool_calls") or []
            text = self._around(turn) if calls else ""
            for function in map(function_of, calls):
                given = function.get("arguments")
                as_python = given and isinstance(given, dict) and repr(given) in text
                shown = (any(form in text for form in _spellings(w)) for w in _telling_words(given))
                if as_python or not all(shown):
                    raise Unrenderable(
                        f"the chat template does not write out the arguments of its call of "
                        f"{function['name']!r:.40}",
                        len(self.marked.pieces),
                    )

    def _check_fields(self, template: ChatTemplate, prompting: bool) -> Iterator[str]:
        for name in self.chat.options.keys() - template.words:
            yield f"conversation(s) set {name!r:.40}, which the chat template does not read"
        for (role, name), values in _other_fields(self.chat.messages).items():
            if name not in template.words or not self._needs(template, prompting, role, name):
                yield f"conversation(s) have turns with {name!r:.40}, which is not used"
            elif role == "assistant" and any(map(_holds_objects, values)):
                raise Unrenderable(
                    f"the chat template puts {name!r:.40} in the assistant's turn, where it "
                    "would be learnt (a call's result belongs in a turn with the role tool)",
                    len(self.marked.pieces),
                )

    def _needs(self, template: ChatTemplate, prompting: bool, role: str, name: str) -> bool:
        """Return whether the text changes without that field.

        A template may read a namesake of it.
        """
        messages = [
            {key: m[key] for key in m if (m["role"], key) != (role, name)}
            for m in self.chat.messages
        ]
        try:
            return template.render(self.chat._replace(messages=messages), prompting) != self.text
        except Unrenderable:
            return True


def _other_fields(messages: list[Message]) -> dict[tuple[str, str], list[Any]]:
    """Return the values of the fields that are no piece, by role and name."""
    called = {function_of(call)["name"] for m in messages for call in m.get("tool_calls") or []}
    found = defaultdict(list)
    for message in messages:
        for name in sorted(message.keys() - _KNOWN_FIELDS):
            role = message["role"]
            value = message[name]
            repeats_call = (role, name) == ("tool", "name") and str(value) in called
            if is_filled(value) and not repeats_call:
                found[role, name].append(value)
    return found


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _spellings(text: str) -> Iterator[str]:
    yield text
    yield from (json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (False, True))


def _telling_words(value: Any) -> Iterator[str]:
    """Pick a word from each text and number, since every template escapes differently."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _telling_words(item)
    elif value is not None and not isinstance(value, bool):
        yield max(re.findall(r"\w+", str(value)), key=len, default="")

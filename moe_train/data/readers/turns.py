"""A list of turns, in any of the usual spellings, as the messages that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from moe_train.data.readers.json_values import decoded, is_filled, parsed
from moe_train.data.readers.marks import MARKS, MarkCheck, forbidding, is_learnt, truth
from moe_train.data.readers.tally import Tally
from moe_train.errors import UserError

Message = dict[str, Any]
Renaming = Mapping[str, str | None]  # by names in lower case

ROLES = ("system", "developer", "user", "assistant", "tool")
FIELDS = ("role", "content", "tool_calls", "reasoning_content", "name", *MARKS)
ARGUMENTS = ("arguments", "parameters", "args", "input")  # of a call
REASONING = ("reasoning_content", "thinking", "reasoning", "tool_plan")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

_CALL = "function_call"
_ROLES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
    "human": "user",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_WORDS_AND_CALLS = re.compile(r"(\s*<think>.*?</think>\s*)?(.*)", re.DOTALL)
_SAYINGS = {"content", "value", "text", "parts", "tool_calls", _CALL}
_CALL_FIELDS = {"name", "function", "id", "call_id", "type", "index"}
_OBJECTS = re.compile(r"""\s*+(\[)?\s*+\{\s*+["']""")
_SPEAKER = re.compile(rf"""["'](role|from)["']: ?["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


class TurnReader:
    def __init__(self, renaming: Renaming, tally: Tally) -> None:
        self._renaming = renaming
        self._tally = tally
        self.mark_check = MarkCheck(may_be_empty=True)

    def read(self, turns: Any, place: str) -> list[Message]:
        """Return a message for each turn.

        A call that is a turn of its own has yet to be `joined`.
        """
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise UserError(
                f'{place}: expected a list of turns such as {{"role": "user", "content": "Hi"}}; '
                f"got {turns!r:.60}"
            )
        return [self._message(turn, f"{place}, turn {n}") for n, turn in enumerate(turns, 1)]

    def spelt_in(self, text: str, place: str) -> list[Message] | None:
        """Return the turns that a string spells out, as in a table, or None for mere text."""
        if not (opening := _OBJECTS.match(text)):
            return None
        value = decoded(text, place)
        if value is text and text.rstrip().endswith(("]", "}")) and looks_like_turns(text):
            raise UserError(f"{place}: a list of turns must be JSON; got {text!r:.60}")
        items = value if isinstance(value, list) else [value]
        if any(map(self.is_turn, items)):
            return items
        if opening[1]:
            self._tally.remarks[
                "cell(s) begin like a list of objects, and are read as text; if they are turns, "
                "name their fields as in data.rename.speaker=role"
            ] += 1
        return None

    def is_turn(self, item: Any) -> bool:
        """Return whether it is a turn.

        An answer may well be JSON with a `role` or a `from` in it.
        """
        if not isinstance(item, dict):
            return False
        turn = self._fields(item)
        if turn.get("type") == _CALL:
            return "name" in turn
        speaker = _folded(turn.get("role", turn.get("from")))
        if self._renaming.get(speaker) in ROLES or speaker in _ROLES:
            return bool(turn.keys() & _SAYINGS)
        return turn.keys() >= {"role", "content"} or turn.keys() == {"from", "value"}

    def _fields(self, turn: Message) -> Message:
        kept = {}
        renamed = {}
        for key, value in turn.items():
            target = self._renaming.get(name := key.strip().lower(), "")
            if target in FIELDS and value is not None:
                renamed[target] = value
            elif target is not None and value is not None:
                kept[name] = value
        return kept | renamed

    def _marks(self, piece: Message) -> Message:
        fields = self._fields(piece)
        return {key: fields[key] for key in fields.keys() & MARKS if truth(fields[key]) is not None}

    def _others(self, piece: Message, used: set[str]) -> list[str]:
        """Return the fields that say something, and are neither used, marks nor ignored."""
        return [
            key
            for key, value in piece.items()
            if key not in used
            and is_filled(value)
            and self._renaming.get(_folded(key), key) is not None
            and not self._marks({key: value})
        ]

    def _message(self, given: Message, place: str) -> Message:
        turn = self._fields(given)
        # OpenAI's Responses API has calls and their results as items without a role.
        if turn.get("type") == _CALL and "role" not in turn:
            call = given | {"id": given.get("call_id")}
            turn = {"role": _CALL, "content": call, **self._marks(given)}
        elif turn.get("type") == "function_call_output":
            self._tally.leave_unused(self._others(given, {"type", "role", "output", "call_id"}))
            ids = {"tool_call_id": turn["call_id"]} if "call_id" in turn else {}
            turn = {"role": "tool", "content": turn.get("output"), **ids, **self._marks(given)}
        refuse_media(turn, place)
        if not turn.keys() & {"role", "from"}:
            raise _lacking("role", given, turn, place)
        role = self._role(turn.pop("role", turn.pop("from", None)), place)
        content = turn.pop("content", turn.pop("value", None))
        if role == _CALL and content is not None:
            words = _WORDS_AND_CALLS.fullmatch(content) if isinstance(content, str) else None
            content, turn["tool_calls"] = words.groups() if words else (None, content)
        calls = _listed(turn.get("tool_calls"), place) + _listed(turn.pop(_CALL, None), place)
        if calls or "tool_calls" in turn:
            turn["tool_calls"] = [self._call(call, place) for call in calls]
        if not content and isinstance(turn.get("refusal"), str):
            content = turn.pop("refusal")
        if content is None and not calls:
            raise _lacking("content", given, turn, place)
        text = "" if content is None else self._text(content, role, place)
        if role in ("assistant", _CALL):
            parts = content if isinstance(content, list) else [{}] * bool(text.strip())
            pieces = [*parts, *(call | _function(call) for call in calls)]
            for piece in (given, *pieces):
                self._check_marks(piece, place)
            turn |= self._shared_mark(pieces, place) if is_learnt(turn) else {}
        if role == _CALL:
            role = "assistant"
            turn[_CALL] = True
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return {"role": role, "content": text, **dict(sorted(turn.items()))}

    def _check_marks(self, piece: Message, place: str) -> None:
        for spelling, value in piece.items():
            for name in self._fields({spelling: value}).keys() & MARKS:
                self.mark_check.check(name, value, place, spelling)

    def _shared_mark(self, pieces: list[Message], place: str) -> Message:
        """Return the mark that a turn takes from its parts and calls."""
        marks = [forbidding(self._marks(piece)) for piece in pieces]
        if any(marks) and not all(marks):
            name = max(marks)[0]
            raise UserError(
                f"{place}: {name} marks only a part of the turn, which is learnt whole or not at "
                f"all; mark the turn itself, or set data.rename.{name}=null to ignore such marks"
            )
        return {"train": False} if any(marks) else {}

    def _role(self, given: Any, place: str) -> str:
        if (role := self._renaming.get(name := _folded(given))) in ROLES:
            return str(role)
        if name not in _ROLES:
            raise UserError(
                f"{place}: the role is {given!r:.60}; use system, user, assistant or tool, or map "
                f"it, as in data.rename.{name[:40] or 'agent'}=assistant"
            )
        return _ROLES[name]

    def _text(self, content: Any, role: str, place: str) -> str:
        if isinstance(content, str):
            return content
        parts: list[Any] = content if isinstance(content, list) else [None]
        kinds = [part.get("type") if isinstance(part, dict) else "" for part in parts]
        if all(
            k in _TEXT_PARTS and isinstance(p.get("text"), str)
            for k, p in zip(kinds, parts, strict=True)
        ):
            self._tally.leave_unused(k for p in parts for k in self._others(p, {"type", "text"}))
            return "".join(part["text"] for part in parts)
        others = [str(kind) for kind in kinds if kind and kind not in _TEXT_PARTS]
        has_media = any(medium in kind for kind in others for medium in MEDIA)
        if role == "tool" and not has_media:
            return json.dumps(content, ensure_ascii=False, default=str)
        found = f"a part of type {others[0]!r}" if others else f"{content!r:.60}"
        raise UserError(f"{place}: the content must be text; got {found}")

    def _call(self, call: Message, place: str) -> Message:
        """Return the call in OpenAI's form, whatever form it had."""
        fields = call | _function(call)
        names = [key for key in fields if self._renaming.get(_folded(key)) == ARGUMENTS[0]]
        given = [key for key in (*names, *ARGUMENTS) if fields.get(key) is not None]
        source = next((key for key in given if fields[key]), None)
        others = self._others(fields, {*_CALL_FIELDS, *([source] if source else given)})
        if others and not given:
            raise UserError(
                f"{place}: a call has no arguments, but has {others[0]!r:.40}; set "
                f"data.rename.{others[0]:.40}=arguments if that holds them, or =null if not"
            )
        self._tally.leave_unused(others)
        function = {"name": fields["name"], "arguments": fields[source] if source else {}}
        if "function" not in call:
            id_ = call.get("id") or call.get("call_id")
            return {**({"id": id_} if id_ else {}), "type": "function", "function": function}
        # A template may print a call as it is, so its fields keep their order.
        function = {key: function[key] for key in call["function"] if key in function} | function
        return {key: call[key] for key in call if key in _CALL_FIELDS} | {"function": function}


PLAIN = TurnReader({}, Tally())  # for turns that a reader makes, to which no renaming applies


def looks_like_turns(text: str) -> bool:
    return bool(_OBJECTS.match(text) and _SPEAKER.search(text))


def joined(messages: list[Message]) -> list[Message]:
    """Join each call that is a turn of its own to the answer before it, if their marks agree."""
    found: list[Message] = []
    for message in messages:
        turn = {key: value for key, value in message.items() if key != _CALL}
        is_bare_call = _CALL in message and turn.keys() <= {"role", "content", "tool_calls", *MARKS}
        last = found[-1] if found else {}
        if is_bare_call and last.get("role") == "assistant" and is_learnt(last) == is_learnt(turn):
            last["content"] += turn["content"]
            last.setdefault("tool_calls", []).extend(turn["tool_calls"])
        else:
            found.append(turn)
    return found


def refuse_media(fields: Mapping[str, Any], place: str) -> None:
    for name in MEDIA:
        if fields.get(name) not in (None, "", [], "[]"):
            raise UserError(
                f"{place}: it has {name!r}, and moe-train trains on text alone; leave such rows "
                f"out or, if their answers hold without it, set data.rename.{name}=null"
            )


def _folded(name: Any) -> str:
    return name.strip().lower() if isinstance(name, str) else ""


def _lacking(field: str, given: Message, rest: Message, place: str) -> UserError:
    listed = ", ".join(repr(name[:40]) for name in list(given)[:40]) or "none"
    texts = [key for key in rest if key not in (*FIELDS, "value") and isinstance(rest[key], str)]
    if field == "role":
        texts.sort(key=lambda key: (_folded(rest[key]) not in _ROLES, len(rest[key])))
    else:
        texts.sort(key=lambda key: (key not in _SAYINGS, -len(rest[key])))
    advice = f". Map it, as in data.rename.{texts[0]:.40}={field}" if texts else ""
    return UserError(f"{place}: the turn has no {field}; the fields found are {listed}{advice}")


def _listed(given: Any, place: str) -> list[Message]:
    """Return the calls in a field, as they are spelt."""
    calls = parsed(given, "a call", place) or []
    calls = [parsed(c, "a call", place) for c in (calls if isinstance(calls, list) else [calls])]
    for call in calls:
        function = _function(call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{place}: a call needs its function's name; got {call!r:.60}")
    return calls


def _function(call: Message) -> Any:
    return call.get("function", call)

"""A list of turns, in any of the usual spellings, as the messages that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from moe_train.data.readers.json_values import parsed
from moe_train.errors import UserError

Message = dict[str, Any]
Renaming = Mapping[str, str | None]  # by names in lower case

ROLES = ("system", "developer", "user", "assistant", "tool")
FIELDS = ("role", "content", "tool_calls", "reasoning_content", "train")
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


def read_turns(turns: Any, renaming: Renaming, place: str) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(
            f'{place}: expected a list of turns such as {{"role": "user", "content": "Hi"}}; '
            f"got {turns!r:.60}"
        )
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        message = _message(_fields(turn, renaming), renaming, f"{place}, turn {number}")
        if message["role"] != _CALL:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant" and len(message) == 3:
            last = messages[-1]  # the call, which has no field of its own, goes on with that turn
            last["content"] += message["content"]
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message | {"role": "assistant"})
    return messages


def refuse_media(fields: Mapping[str, Any], place: str) -> None:
    for name in MEDIA:
        if fields.get(name) not in (None, "", [], "[]"):
            raise UserError(
                f"{place}: it has {name!r}, and moe-train trains on text alone; leave such rows "
                f"out or, if their answers hold without it, set data.rename.{name}=null"
            )


def _fields(turn: Message, renaming: Renaming) -> Message:
    fields = {}
    for key, value in turn.items():
        target = renaming.get(name := key.strip().lower(), name)
        if target is not None and value is not None:
            fields[target if target in FIELDS else name] = value
    # OpenAI's Responses API has calls and their results as items without a role.
    if fields.get("type") == _CALL and "role" not in fields:
        call = {key: fields.get(key) for key in ("name", "arguments", "call_id")}
        return {"role": _CALL, "content": call}
    if fields.get("type") == "function_call_output":
        result = {"role": "tool", "content": fields.get("output")}
        return result | ({"tool_call_id": fields["call_id"]} if "call_id" in fields else {})
    return fields


def _message(turn: Message, renaming: Renaming, place: str) -> Message:
    refuse_media(turn, place)
    role = _role(turn.pop("role", turn.pop("from", None)), renaming, place)
    content = turn.pop("content", turn.pop("value", None))
    if role == _CALL:
        words = _WORDS_AND_CALLS.fullmatch(content) if isinstance(content, str) else None
        content, turn["tool_calls"] = words.groups() if words else (None, content)
    if legacy := turn.pop(_CALL, None):
        turn["tool_calls"] = [*_calls(turn.get("tool_calls"), place), *_calls(legacy, place)]
    if role == _CALL or turn.get("tool_calls"):
        turn["tool_calls"] = _calls(turn["tool_calls"], place)
    if not content and isinstance(turn.get("refusal"), str):
        content = turn.pop("refusal")
    text = "" if content is None and turn.get("tool_calls") else _text(content, role, place)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return {"role": role, "content": text, **dict(sorted(turn.items()))}


def _role(given: Any, renaming: Renaming, place: str) -> str:
    name = given.strip().lower() if isinstance(given, str) else ""
    if (role := renaming.get(name)) in ROLES:
        return str(role)
    if name not in _ROLES:
        raise UserError(
            f"{place}: the role is {given!r}; use system, user, assistant or tool, or map it, as "
            f"in data.rename.{name or 'speaker'}={'assistant' if name else 'role'}"
        )
    return _ROLES[name]


def _text(content: Any, role: str, place: str) -> str:
    if isinstance(content, str):
        return content
    parts: list[Any] = content if isinstance(content, list) else [None]
    kinds = [part.get("type") if isinstance(part, dict) else "" for part in parts]
    if all(
        k in _TEXT_PARTS and isinstance(p.get("text"), str)
        for k, p in zip(kinds, parts, strict=True)
    ):
        return "".join(part["text"] for part in parts)
    others = [str(kind) for kind in kinds if kind and kind not in _TEXT_PARTS]
    has_media = any(medium in kind for kind in others for medium in MEDIA)
    if role == "tool" and content is not None and not has_media:
        return json.dumps(content, ensure_ascii=False, default=str)
    found = f"a part of type {others[0]!r}" if others else f"{content!r:.60}"
    raise UserError(f"{place}: the content must be text; got {found}")


def _calls(given: Any, place: str) -> list[Message]:
    """In OpenAI's form, whatever theirs was."""
    calls = parsed(given, "a call", place) or []
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        call = parsed(call, "a call", place)
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{place}: a call needs its function's name; got {call!r:.60}")
        if function is call:
            own = dict(call)
            own.pop("type", None)
            id_ = own.pop("id", own.pop("call_id", None))
            call = {**({"id": id_} if id_ else {}), "type": "function", "function": own}
        function = call["function"]
        if function.get("arguments") is None:
            function["arguments"] = function.pop("parameters", function.pop("args", None)) or {}
        found.append(call)
    return found

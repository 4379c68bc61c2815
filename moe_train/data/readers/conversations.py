"""Rows that hold a conversation: `messages`, ShareGPT, or a prompt and its completion."""

import json
from dataclasses import dataclass
from typing import Any

from moe_train.errors import UserError

Message = dict[str, Any]

# The fields of each form, in the order in which a row is tried.
FORMS = (("messages",), ("conversations",), ("conversation",), ("prompt", "completion"))
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"},
    **{"chatgpt": "assistant", "bard": "assistant", "bing": "assistant", "model": "assistant"},
}


@dataclass
class Conversation:
    messages: list[Message]
    tools: Any = None
    first_trained: int = 0  # assistant turns before this one are only context
    place: str = ""  # for errors. It is not part of the content

    def to_bytes(self) -> bytes:
        content = [self.messages, self.tools, self.first_trained]
        try:
            return json.dumps(content, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise UserError(
                f"{self.place}: {half} is half of a surrogate pair; remove it"
            ) from error

    @classmethod
    def from_bytes(cls, data: bytes) -> "Conversation":
        return cls(*json.loads(data))


def read_conversation(cells: list[Any], tools: Any, place: str) -> Conversation:
    """From the cells of one of `FORMS`."""
    if isinstance(tools, str):
        tools = _parsed(tools, "tools", place) if tools.strip() else None
    if len(cells) == 1:
        [cell] = cells
        listed = _parsed(cell, "the conversation", place) if isinstance(cell, str) else cell
        return Conversation(_messages(listed, place), tools or None, 0, place)
    prompt, completion = (
        _messages([{"role": role, "content": cell}] if isinstance(cell, str) else cell, place)
        for role, cell in zip(("user", "assistant"), cells, strict=True)
    )
    return Conversation(prompt + completion, tools or None, len(prompt), place)


def _parsed(text: str, what: str, place: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(text.strip() or "[]")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: {what} must be a list, or one written as JSON") from error


def _messages(turns: Any, place: str) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError(
            f'{place}: expected a list of turns such as {{"role": "user", "content": "Hi"}}; '
            f"got {turns!r:.60}"
        )
    return [_message(turn, f"{place}, turn {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: Message, place: str) -> Message:
    # Parquet gives every turn all the fields that any has.
    turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    role = turn.pop("role", turn.pop("from", None))
    content = turn.pop("content", turn.pop("value", None))
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise UserError(f"{place}: the role is {role!r}; use system, user, assistant or tool")
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and turn.get("tool_calls")):
        raise UserError(f"{place}: the content must be text; got {content!r:.60}")
    content = (content or "").replace("\r\n", "\n").replace("\r", "\n")
    return {"role": _ROLES[role.strip().lower()], "content": content, **dict(sorted(turn.items()))}

"""Ways to say the same to a template that does not take a conversation as it is."""

import json
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from moe_train.data.chat.pieces import as_parts, function_of
from moe_train.data.chat.template import Chat
from moe_train.data.readers.turns import Message


def candidates(chat: Chat) -> Iterator[tuple[Chat, list[str]]]:
    """Yield the least changed first, each with the remarks on its changes."""
    chat = _with_calls(chat, _parsed_arguments)
    yield chat, []
    useful = [adapt for adapt in _ADAPTATIONS if adapt(chat) != chat]
    for size in range(1, len(useful) + 1):
        for chosen in combinations(useful, size):
            adapted = chat
            for adapt in chosen:
                adapted = adapt(adapted)
            yield adapted, [remark for adapt in chosen if (remark := _ADAPTATIONS[adapt])]


def _with_calls(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    messages = [
        m | {"tool_calls": [*map(change, m["tool_calls"])]} if m.get("tool_calls") else m
        for m in chat.messages
    ]
    return chat._replace(messages=messages)


def _with_arguments(call: Message, arguments: Any) -> Message:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _parsed_arguments(call: Message) -> Message:
    """Parse a call's arguments, since most templates would quote OpenAI's string again."""
    if not isinstance(given := call["function"]["arguments"], str):
        return call
    try:
        return _with_arguments(call, json.loads(given.strip() or "{}"))
    except (ValueError, RecursionError):  # then the string is what the model is to write
        return call


def _arguments_as_text(chat: Chat) -> Chat:
    def change(call: Message) -> Message:
        given = call["function"]["arguments"]
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return _with_arguments(call, text)

    return _with_calls(chat, change)


def _flat_calls(chat: Chat) -> Chat:
    return _with_calls(
        chat, lambda call: {k: call[k] for k in call.keys() & {"id"}} | call["function"]
    )


def _nested_tools(chat: Chat) -> Chat:
    tools = chat.tools and [{"type": "function", "function": function_of(t)} for t in chat.tools]
    return chat._replace(tools=tools)


def _developer_as_system(chat: Chat) -> Chat:
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in chat.messages]
    return chat._replace(messages=messages)


def _system_in_next_turn(chat: Chat) -> Chat:
    later: list[Message] = []  # in reverse
    for message in reversed(chat.messages):
        if message["role"] in ("system", "developer") and later and later[-1]["role"] == "user":
            joined = "\n\n".join(filter(None, (message["content"], later[-1]["content"])))
            later[-1] = later[-1] | {"content": joined}
        else:
            later.append(message)
    return chat._replace(messages=later[::-1])


def _content_as_parts(chat: Chat) -> Chat:
    return chat._replace(messages=[m | {"content": as_parts(m["content"])} for m in chat.messages])


# A remark is for a change that a user must repeat when prompting the model. Parts come last.
_ADAPTATIONS: dict[Callable[[Chat], Chat], str | None] = {
    _arguments_as_text: None,
    _flat_calls: None,
    _nested_tools: None,
    _developer_as_system: "conversation(s) have their developer turn rendered as a system turn",
    _system_in_next_turn: (
        "conversation(s) have their system turn joined to the user's, since the chat template "
        "has no place for it"
    ),
    _content_as_parts: None,
}

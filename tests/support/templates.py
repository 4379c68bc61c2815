"""The chat templates that TRL ships, and conversations in which every piece is its own word."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.chat.template import Unrenderable
from moe_train.data.readers.conversation import Conversation
from moe_train.data.tokenizer import named_tokenizer

_FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TRL_TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("*.jinja"))}
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'\"{]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?s>"
    r"|</(?:assistant|user|system)>|<(?:assistant|user|system)>"
)


def tokenizer_for(template, special=None):
    """Bytes, and the special tokens that the template spells."""
    tokenizer = named_tokenizer("bytes")
    special = sorted(set(_SPECIAL.findall(template))) if special is None else special
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.chat_template = template
    return tokenizer


def scored_runs(tokenizer, ids, marks):
    runs = groupby(zip(ids, marks, strict=True), key=lambda pair: bool(pair[1]))
    return [tokenizer.decode([id_ for id_, _ in run]) for scored, run in runs if scored]


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(text, *numbers, as_text=False, **fields):
    calls = []
    for number in numbers:
        arguments = {"city": f"OwnValue{number}", "days": 40 + number}
        function = {
            "name": "forecast",
            "arguments": json.dumps(arguments) if as_text else arguments,
        }
        calls.append({"id": f"call0000{number}", "type": "function", "function": function})
    return said("assistant", text, tool_calls=calls, **fields)


def result(number):
    return said("tool", f"OtherResult{number}", tool_call_id=f"call0000{number}", name="forecast")


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "OtherTool",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Where"},
                    "days": {"type": "integer", "description": "How long"},
                },
                "required": ["city"],
            },
        },
    }
]
_SYSTEM = said("system", "OtherSystem")
_ASK, _ASK_AGAIN = said("user", "OtherQuestion1"), said("user", "OtherQuestion2")
_ANSWER, _LAST = said("assistant", "OwnAnswer1"), said("assistant", "OwnAnswer2")
# A word that begins with Own is the assistant's. One with Aside is too, but a template may drop it.
CONVERSATIONS = {
    "one exchange": [_ASK, _ANSWER],
    "system turn": [_SYSTEM, _ASK, _ANSWER, _ASK_AGAIN, _LAST],
    "reasoning": [
        *(_ASK, _ANSWER | {"reasoning_content": "AsideThought1"}),
        *(_ASK_AGAIN, _LAST | {"reasoning_content": "AsideThought2"}),
    ],
    "call": [_SYSTEM, _ASK, calling("", 1), result(1), _ANSWER, _ASK_AGAIN, _LAST],
    "two rounds": [_ASK, calling("", 1), result(1), calling("", 2), result(2), _ANSWER],
    "parallel calls": [_ASK, calling("", 1, 2), result(1), result(2), _ANSWER],
    "words beside a call": [_ASK, calling("AsideWords", 1), result(1), _ANSWER],
    "final call": [_ASK, _ANSWER, _ASK_AGAIN, calling("", 1)],
}


def tools_for(messages):
    return TOOLS if any("tool_calls" in message for message in messages) else None


def tokenizer_of(name):
    """With a fixed date, which transformers would otherwise take from the clock."""
    template = TRL_TEMPLATES[name].read_text(encoding="utf-8")
    return tokenizer_for(re.sub(r"strftime_now\(.*?\)", "'2025-01-01'", template))


def encodings(tokenizer):
    encoder = ChatEncoder(tokenizer)
    for case, messages in CONVERSATIONS.items():
        try:
            yield case, encoder.encode(Conversation(messages, tools_for(messages)))
        except Unrenderable:
            continue


def by_transformers(tokenizer, messages, ids, **options):
    """Its encoding of the messages, in whichever form gives the start of these ids."""
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, in_parts):
        try:
            theirs = tokenizer.apply_chat_template(form, return_dict=True, **options)
        except Exception:  # noqa: BLE001
            continue
        if ids[: len(theirs["input_ids"])] == theirs["input_ids"]:
            return theirs
    return None

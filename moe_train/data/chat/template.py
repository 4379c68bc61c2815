"""Renders a conversation through a chat template, and marks what the assistant wrote."""

import copy
import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.data.chat.turns import Turns
from moe_train.data.readers.conversations import Conversation, Message
from moe_train.data.tokenizer import read_tokenizer
from moe_train.errors import UserError, first_line
from moe_train.files import user_path

# For a tokenizer that has none. It needs no token but the one that ends a document.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ (eos_token or sep_token) if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_PROBE = "Qx7"
_EXCHANGE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}]
_DATE = datetime(2025, 1, 1)  # for templates that print today's, which would change the tokens
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class Encoded(NamedTuple):
    ids: list[int]
    trained: NDArray[np.bool_]
    trained_bytes: int


def read_template(name: str) -> str:
    """From a Jinja file, or a tokenizer's folder or hub id."""
    if not (path := user_path(name)).is_file() and path.suffix not in (".jinja", ".j2"):
        tokenizer = read_tokenizer(name, key="data.chat_template")
        if not tokenizer.chat_template:
            raise UserError(f"data.chat_template: the tokenizer {name} has no chat template")
        return str(tokenizer.get_chat_template())
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.chat_template: cannot read {name} as UTF-8: {error}") from error
    if not template.strip():
        raise UserError(f"data.chat_template: {name} is empty")
    return template


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {*tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))
        # Without tools and with them, since a tokenizer may have a template for each.
        given = [tokenizer.get_chat_template(tools=t) for t in (None, [{"type": "function"}])]
        self._templates = [_TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), t) for t in given]

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompting,
                chat_template=self._templates[bool(tools)],
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses it: {first_line(error)}") from error
        return text

    def encode(self, conversation: Conversation, prompting: bool = False) -> Encoded:
        """A special token's spelling inside a message stays text: a cut goes through it."""
        written = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False)
        cut, mark, *_ = (character for character in _NONCHARACTERS if character not in written)
        messages, tools = self._with_cuts([conversation.messages, conversation.tools], cut)
        try:  # most templates want a call's arguments as an object, and some as a string
            text = self.render(parsed := [*map(_with_parsed_calls, messages)], tools, prompting)
            messages = parsed
        except UserError:
            text = self.render(messages, tools, prompting)
        render = partial(self.render, tools=tools)
        turns = [
            number
            for number, message in enumerate(messages)
            if message["role"] == "assistant" and number >= conversation.first_trained
        ]
        spans = (
            Turns(render, self._special, self.closing, messages, mark).find(turns) if turns else []
        )
        if spans and spans[-1][1] > len(text):  # its template leaves the end to the next turn
            text += self.closing
        for number, (first, last) in zip(turns, spans, strict=True):
            if not all(name in text[first:last] for name in _called(messages[number])):
                raise UserError(
                    "the chat template leaves its tool_calls out; give another with "
                    "data.chat_template"
                )

        ids, offsets, done = [], [], 0
        for piece in text.split(cut):
            encoded = self._tokenizer(
                piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            ids += encoded["input_ids"]
            offsets += [(done + start, done + end) for start, end in encoded["offset_mapping"]]
            done += len(piece) + 1
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        trained, size = np.zeros(len(ids), bool), 0
        for first, last in spans:
            trained |= (starts < last) & ((ends > first) | (starts >= first))
            size += len(self._special.sub("", text[first:last]).replace(cut, "").encode())
        trained[:1] = False  # nothing predicts it
        return Encoded(ids, trained, size)

    @cached_property
    def closing(self) -> str:
        """What ends an assistant's turn before a user's: up to a special token, or white space."""
        after = self.render([*_EXCHANGE, _EXCHANGE[0]]).partition(_PROBE)[2]
        special = self._special.search(after)
        return after[: special.end() if special else len(after) - len(after.lstrip())]

    def end_of_turn(self) -> int | None:
        """The token with which the model should stop. Some templates have one for a last turn."""
        special = self._special.search(self.render(_EXCHANGE).partition(_PROBE)[2] + self.closing)
        return self._tokenizer.convert_tokens_to_ids(special[0]) if special else None

    def _with_cuts(self, value: Any, cut: str) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + cut + found[0][1:], value)
        if isinstance(value, list):
            return [self._with_cuts(item, cut) for item in value]
        if isinstance(value, dict):
            return {key: self._with_cuts(item, cut) for key, item in value.items()}
        return value


def _calls(message: Message) -> list[dict[str, Any]]:
    if not isinstance(calls := message.get("tool_calls"), list):
        return []
    functions = (call.get("function", call) for call in calls if isinstance(call, dict))
    return [function for function in functions if isinstance(function, dict)]


def _called(message: Message) -> list[str]:
    return [name for call in _calls(message) if isinstance(name := call.get("name"), str)]


def _with_parsed_calls(message: Message) -> Message:
    """OpenAI's format has the arguments as JSON in a string, which a template would quote again."""
    message = copy.deepcopy(message) if _calls(message) else message
    for call in _calls(message):
        if isinstance(call.get("arguments"), str):
            with suppress(ValueError):  # then the string is what the model is to write
                call["arguments"] = json.loads(call["arguments"])
    return message

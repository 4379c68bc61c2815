"""Renders a conversation through a chat template, and finds the tokens that the assistant wrote.

Few templates mark those, so they are found from what the template renders for each prefix.
"""

import json
import os
import re
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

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
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"data.chat_template: cannot read {name} as UTF-8: {error}") from error


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = {*tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))

    def render(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template refuses it: {first_line(error)}") from error
        return text

    def encode(self, conversation: Conversation, prompting: bool = False) -> Encoded:
        """A special token's spelling inside a message stays text: a cut goes through it."""
        written = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False)
        cut = next(character for character in _NONCHARACTERS if character not in written)
        messages, tools = self._with_cuts([conversation.messages, conversation.tools], cut)
        text = self.render(messages, tools, prompting)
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
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and number >= conversation.first_trained:
                first, last = self._turn(text, messages, tools, number)
                trained |= (starts < last) & ((ends > first) | (starts >= first))
                size += len(self._special.sub("", text[first:last]).replace(cut, "").encode())
        trained[:1] = False  # nothing predicts it
        return Encoded(ids, trained, size)

    @cached_property
    def closing(self) -> str:
        """What ends an assistant's turn: up to the first special token, or else white space."""
        roles = {"user": "a", "assistant": _PROBE}
        turns = [{"role": role, "content": content} for role, content in roles.items()]
        after = self.render([*turns, turns[0]]).partition(_PROBE)[2]
        special = self._special.search(after)
        return after[: special.end() if special else len(after) - len(after.lstrip())]

    def end_of_turn(self) -> int | None:
        special = self._special.search(self.closing)
        return self._tokenizer.convert_tokens_to_ids(special[0]) if special else None

    def _turn(self, text: str, messages: list[Message], tools: Any, number: int) -> tuple[int, int]:
        """From where the model would take over to where it would stop, its end token included."""
        content = messages[number]["content"].strip()
        first = max(0, text.find(content))
        if number:
            prompt = self.render(messages[:number], tools, prompting=True)
            first = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
            before = messages[number - 1]["content"].strip()
            if before and before in prompt and before not in text[:first]:
                raise UserError(
                    "the chat template rewrites earlier turns as a conversation grows, so the "
                    "assistant's cannot be found; give another with data.chat_template"
                )
        so_far = self.render(messages[: number + 1], tools)
        if text.startswith(so_far):
            # White space after the end token only separates turns.
            specials = list(self._special.finditer(so_far, first))
            ends_there = specials and not so_far[specials[-1].end() :].strip()
            return first, specials[-1].end() if ends_there else len(so_far)
        # The template writes the last turn in another way, as those that hide old reasoning do.
        ending = content if content in text[first:] else content.rpartition("\n")[2]
        found = text.find(ending, first)
        last = text.find(self.closing, found + len(ending) if found >= 0 else first)
        return first, last + len(self.closing) if last >= 0 else len(text)

    def _with_cuts(self, value: Any, cut: str) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + cut + found[0][1:], value)
        if isinstance(value, list):
            return [self._with_cuts(item, cut) for item in value]
        if isinstance(value, dict):
            return {key: self._with_cuts(item, cut) for key, item in value.items()}
        return value

"""A conversation's tokens, with those marked that the assistant wrote."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.data.chat.adaptations import candidates
from moe_train.data.chat.formatted import Markers
from moe_train.data.chat.pieces import function_of, unused_digits
from moe_train.data.chat.rendering import Rendering
from moe_train.data.chat.template import Chat, ChatTemplate, Unrenderable
from moe_train.data.chat.turns import Habits, Turns
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.marks import MARKS, is_learnt, truth
from moe_train.data.tokenizer import SPELT_OUT

_QUESTION, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "Qx7"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


class Encoded(NamedTuple):
    ids: list[int]
    trained: NDArray[np.bool_]
    trained_bytes: int


class ChatEncoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        keep_special_tokens: bool = False,
        remarks: Counter[str] | None = None,
    ) -> None:
        """`remarks` counts the conversations of which there is something to say."""
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._keeps = keep_special_tokens
        self._special = self._template.special
        self.remarks = Counter() if remarks is None else remarks
        self._markers = Markers(self._template)
        self._habits: dict[str, Habits] = {}

    def encode(self, conversation: Conversation, prompting: bool = False) -> Encoded:
        """Tokenise a conversation. A special token's spelling inside a message stays text."""
        if not prompting:
            if formatted := self._markers.formatted(conversation):
                spans = [formatted.answer] * is_learnt(conversation.messages[-1])
                return self._tokenised(formatted.text, spans, unused_digits(formatted.text) + "2")
            conversation = self._markers.unformatted(conversation)
        given = Chat(conversation.messages, conversation.tools, conversation.options)
        digits = unused_digits(json.dumps(given) + " ".join(self._template.words))
        cut = f"{digits}2"
        messages, tools = self._with_cuts([given.messages, given.tools], cut)
        chat = given if self._keeps else Chat(messages, tools, given.options)
        rendering, remarks = self._render(chat, f"{digits}0", prompting)
        remarks |= {*_remarks_on(conversation), *[f"conversation(s) {SPELT_OUT}"] * (chat != given)}
        learnt = [
            not prompting and number >= conversation.first_trained and is_learnt(message)
            for number, message in enumerate(conversation.messages)
            if message["role"] == "assistant"
        ]
        text, spans = self._spans(rendering, learnt)
        if spans and not self._special.search(text, *spans[-1]):
            text, spans[-1] = self._ended(text, spans[-1])
        self.remarks.update(sorted(remarks))
        return self._tokenised(text, spans, cut)

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Return the tokens that training would put before an answer to the conversation."""
        answered = replace(conversation, messages=[*conversation.messages, _ANSWER])
        if formatted := self._markers.formatted(answered):
            prompt = formatted.text[: formatted.answer[0]]
            return self._tokenised(prompt, [], unused_digits(prompt) + "2").ids
        return self.encode(self._markers.unformatted(conversation), prompting=True).ids

    def bare_answer(self, answer: str) -> str:
        """Return an answer without the end token that its row may have spelt out."""
        return self._markers.without_end(answer)

    def _ended(self, text: str, answer: tuple[int, int]) -> tuple[str, tuple[int, int]]:
        """Return the text up to the last answer, and an end token for the model to learn."""
        text = text[: answer[1]] + (self._tokenizer.eos_token or self._tokenizer.sep_token)
        return text, (answer[0], len(text))

    def stop_tokens(self) -> list[int]:
        """Return the tokens that end an answer or a call, but none that also ends reasoning."""
        thinking = {"reasoning_content": "c"}
        calling = _ANSWER | {"content": "", "tool_calls": [_CALL]}
        last, call, earlier = (
            self._scored(*turns)
            for turns in ([_ANSWER | thinking], [calling | thinking], [_ANSWER, _QUESTION])
        )
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        if decode(earlier[-1:]) in decode(last).rpartition(_ANSWER["content"])[0]:
            earlier = []
        ends = dict.fromkeys([*last[-1:], *call[-1:], *earlier[-1:]])
        spelt = self._tokenizer.convert_ids_to_tokens
        return [token for token in ends if self._special.fullmatch(spelt(token))]

    def _scored(self, *turns: dict[str, Any]) -> list[int]:
        with suppress(Unrenderable):  # then no conversation of the data has such a turn
            ids, trained, _ = self.encode(Conversation([_QUESTION, *turns]))
            return [token for token, scored in zip(ids, trained, strict=True) if scored]
        return []

    def _render(self, chat: Chat, digits: str, prompting: bool) -> tuple[Rendering, set[str]]:
        faults = []
        for candidate, changes in candidates(chat):
            try:
                rendering = Rendering(self._template, candidate, digits, prompting)
            except Unrenderable as fault:
                faults.append(fault)
            else:
                return rendering, {*changes, *rendering.remarks}
        # The fault that no form mends is the one that comes latest, or else most often.
        counts = Counter(map(str, faults))
        raise max(reversed(faults), key=lambda fault: (fault.pieces_shown, counts[str(fault)]))

    def _spans(self, rendering: Rendering, learnt: list[bool]) -> tuple[str, list[tuple[int, int]]]:
        if not any(learnt):
            return rendering.text, []
        chat = rendering.chat
        key = json.dumps([isinstance(chat.messages[0]["content"], str), chat.options])
        if key not in self._habits:
            self._habits = {
                **dict(list(self._habits.items())[-8:]),
                key: Habits(self._template, chat),
            }
        turns = Turns(rendering, self._habits[key])
        answers = (n for n, message in enumerate(chat.messages) if message["role"] == "assistant")
        wanted = (number for number, is_wanted in zip(answers, learnt, strict=True) if is_wanted)
        return turns.text, [span for number in wanted for span in turns.spans(number)]

    def _tokenised(self, text: str, spans: list[tuple[int, int]], cut: str) -> Encoded:
        ids = []
        offsets = []
        done = 0
        for piece in text.split(cut):
            encoded = self._tokenizer(
                piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            ids += encoded["input_ids"]
            offsets.append(done + np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2))
            done += len(piece) + len(cut)
        scored = np.zeros(len(text) + 1, bool)
        size = 0
        for start, end in spans:
            scored[start:end] = True
            size += len(self._special.sub("", text[start:end]).replace(cut, "").encode())
        (starts, ends) = np.concatenate(offsets).T
        before = np.append(0, scored.cumsum())
        trained = before[np.maximum(ends, starts + 1)] > before[starts]
        trained[:1] = False  # nothing predicts it
        return Encoded(ids, trained, size)

    def _with_cuts(self, value: Any, cut: str) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + cut + found[0][1:], value)
        if isinstance(value, list):
            return [self._with_cuts(item, cut) for item in value]
        if isinstance(value, dict):
            return {key: self._with_cuts(item, cut) for key, item in value.items()}
        return value


def _remarks_on(conversation: Conversation) -> Iterator[str]:
    for message in conversation.messages:
        for name in message.keys() & MARKS:
            if truth(message[name]) == MARKS[name] and message["role"] != "assistant":
                yield "conversation(s) mark other turns than the assistant's, which are not learnt"
        for function in map(function_of, message.get("tool_calls") or []):
            if isinstance(given := function["arguments"], dict) and None in given.values():
                yield "conversation(s) have a call with a null argument, which is learnt as null"

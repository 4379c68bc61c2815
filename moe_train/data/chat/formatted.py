"""Recognises prompts and answers that have been through a chat template already."""

import re
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

from moe_train.data.chat.template import Chat, ChatTemplate, Unrenderable
from moe_train.data.readers.conversation import Conversation

_QUESTION, _ANSWER = "Zq3", "Qx7"
_NO_THOUGHTS = re.compile(r"(\s|</?think>)*")  # what a prompt may have after the assistant's header
_THOUGHTS_OR_HALF_A_TAG = re.compile(r"<think>.*|<[^<>]*\Z", re.DOTALL)
# How the common templates open a turn, since a row may be in another than the tokenizer's.
_OPENING = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)?\s*"
    r"((<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|start_of_role\|>|<\|start\|>)"
    r"(system|user|assistant|model)|<\|(system|user|assistant)\|>|<\uff5cUser\uff5c>|\[INST\])"
)


class Formatted(NamedTuple):
    text: str
    answer: tuple[int, int]  # its span


class Markers:
    """What a template puts around an answer, learnt from one exchange."""

    def __init__(self, template: ChatTemplate) -> None:
        self._special = template.special
        tokenizer = template.tokenizer
        question = {"role": "user", "content": _QUESTION}
        asked = answered = ""
        with suppress(Unrenderable):  # then it takes no such exchange as the rows would be, either
            asked = template.render(Chat([question]), prompting=True)
            answered = template.render(Chat([question, {"role": "assistant", "content": _ANSWER}]))
        bridges = [text.partition(_QUESTION)[2] for text in (asked, answered.partition(_ANSWER)[0])]
        shared = commonprefix(bridges)  # noqa: RUF071
        self._bridge = _THOUGHTS_OR_HALF_A_TAG.sub("", shared).rstrip()
        self._after_bridge = bridges[0].removeprefix(self._bridge)
        closing = self._special.search(answered.partition(_ANSWER)[2])
        self._end = closing[0] if closing else tokenizer.eos_token or ""
        self._ends = tuple(filter(None, (self._end, tokenizer.eos_token)))
        starts = tokenizer.bos_token and asked.startswith(tokenizer.bos_token)
        self._start = tokenizer.bos_token if starts else ""

    def formatted(self, conversation: Conversation) -> Formatted | None:
        """Return the text of a prompt and its answer, if they meet at the assistant's header."""
        messages = conversation.messages
        if [message["role"] for message in messages] != ["user", "assistant"] or conversation.tools:
            return None
        if not re.search(r"\w", self._bridge):
            return None
        prompt, answer = (message["content"] for message in messages)
        text = prompt + answer
        header = text.rfind(self._bridge, 0, len(prompt) + len(self._bridge))
        begins = header + len(self._bridge)
        rest = prompt[begins:]
        if header < 0 or not (rest == self._after_bridge or _NO_THOUGHTS.fullmatch(rest)):
            return None
        if begins >= len(prompt):  # the line break after the header is the template's
            begins += text.startswith("\n", begins) + text.startswith("\n\n", begins)
        start = "" if text.startswith(self._start) else self._start
        begins = max(begins, len(prompt))
        text = start + text[:begins] + self.without_end(text[begins:]) + self._end
        return Formatted(text, (len(start) + begins, len(text)))

    def unformatted(self, conversation: Conversation) -> Conversation:
        """Make the turns ready for the template, which ends each answer itself."""
        messages = []
        for message in conversation.messages:
            content = message["content"]
            if _OPENING.match(content) or self._has_markers(content):
                raise Unrenderable(
                    f"its {message['role']} turn {content!r:.40} has been through a chat template "
                    "already, but the row is not one prompt and its answer in this one; give the "
                    "turns without the template's markers"
                )
            if message["role"] == "assistant":
                content = self.without_end(content) or content
            messages.append(message | {"content": content})
        return replace(conversation, messages=messages)

    def _has_markers(self, content: str) -> bool:
        """Return whether it has this template's header, other than within a sentence."""
        if not (self._special.search(self._bridge) and self._bridge in content):
            return False
        return bool(self._special.match(content)) or content.rstrip().endswith(self._bridge)

    def without_end(self, answer: str) -> str:
        while end := next(filter(answer.rstrip().endswith, self._ends), None):
            answer = answer.rstrip().removesuffix(end)
        return answer

"""Finds the assistant's turns in a rendered conversation.

Few templates mark them, and many rewrite earlier turns as a conversation grows, to hide old
reasoning. So each turn is found from the end of the message before it, which a mark reveals.
"""

import os
import re
from collections.abc import Callable

from moe_train.data.readers.conversations import Message
from moe_train.errors import UserError


class Turns:
    def __init__(
        self,
        render: Callable[..., str],
        special: re.Pattern[str],
        closing: str,
        messages: list[Message],
        mark: str,
    ) -> None:
        """`closing` ends an assistant's turn before a user's. No message holds `mark`."""
        self._render, self._special, self._closing = render, special, closing
        self._messages, self._mark = messages, mark
        self._text, self._ends = self._located(messages)

    def find(self, numbers: list[int]) -> list[tuple[int, int]]:
        """For each, from where the model would take over to where it would stop.

        The last may end beyond the text, if that still lacks its `closing`.
        """
        return [(first := self._start(number), self._end(number, first)) for number in numbers]

    def _start(self, number: int) -> int:
        if not number:
            return max(0, self._text.find(self._messages[0]["content"].strip()))
        prompt, ends = self._located(self._messages[:number], prompting=True)
        if not (known := ends.keys() & self._ends.keys()):
            return _shared(prompt, self._text)
        end, header = self._ends[max(known)], prompt[ends[max(known)] :]
        if not (shared := _shared(header, self._text[end:])) and header:
            raise UserError(
                "the assistant's turns cannot be found in what the chat template makes of it; "
                "give another with data.chat_template"
            )
        # Where the prompt goes on with `<think>` and the turn with `<tool_call>`, they part at `<`.
        partial_tag = re.search(r"<[^<>\s]*$", header[:shared]) if shared < len(header) else None
        return end + (partial_tag.start() if partial_tag else shared)

    def _end(self, number: int, first: int) -> int:
        text, so_far = self._text, self._render(self._messages[: number + 1])
        specials = list(self._special.finditer(so_far))
        closed = bool(specials) and not so_far[specials[-1].end() :].strip()
        if closed and text.startswith(so_far):
            return specials[-1].end()  # white space after it only separates turns
        start = max(first, self._ends.get(number, 0))
        limit = min((end for n, end in self._ends.items() if n > number), default=len(text))
        if closed or not self._special.search(self._closing):
            if text.startswith(so_far):
                return len(so_far)
            for ending in [*([specials[-1][0]] if closed else []), self._closing]:
                if (found := text.find(ending, start, limit)) >= 0:
                    return found + len(ending)
            return start
        # The next role's token ends the turn. One that is part of the turn, as in a call, does not.
        own = {s[0] for s in self._special.finditer(so_far, _shared(so_far, text[:first]))}
        search_from = len(so_far) if text.startswith(so_far) else start
        after = self._special.finditer(text, search_from, limit)
        beyond = len(text) + len(self._closing) if number + 1 == len(self._messages) else start
        return next((s.end() for s in after if s[0] not in own - {self._closing}), beyond)

    def _located(
        self, messages: list[Message], prompting: bool = False
    ) -> tuple[str, dict[int, int]]:
        """The text, and where in it each message's content ends, for those that it shows."""
        text, mark, marked = self._render(messages, prompting=prompting), self._mark, []
        for number, message in enumerate(messages):
            content = message["content"]
            end = len(content.rstrip())
            tagged = f"{content[:end]}{mark}{number}{mark}{content[end:]}" if end else content
            marked.append(message | {"content": tagged})
        parts = self._render(marked, prompting=prompting).split(mark)
        ends, at = {}, 0
        if "".join(parts[::2]) == text:
            for part, number_text in zip(parts[::2], parts[1::2], strict=False):
                ends[int(number_text)] = at = at + len(part)
            return text, ends
        for number, message in enumerate(messages):  # the template looks at how contents end
            ending = message["content"].strip().rpartition("\n")[2]
            if ending and (found := text.find(ending, at)) >= 0:
                ends[number] = at = found + len(ending)
        return text, ends


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071

"""A conversation, whatever form its row had."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from moe_train import limits
from moe_train.data.readers.turns import (
    Message,
)
from moe_train.errors import UserError


@dataclass
class Conversation:
    messages: list[Message]
    tools: Any = None
    first_trained: int = 0  # assistant turns before this one are only context
    options: dict[str, Any] = field(default_factory=dict)  # the row's chat_template_kwargs
    place: str = ""  # for errors. It is not part of the content
    rejected: list[Message] | None = None  # a pair's other turns from `first_trained` on

    def size(self) -> int:
        return sum(len(message["content"]) for message in self.messages + (self.rejected or []))

    def sides(self) -> list["Conversation"]:
        """Return the conversation and, of a pair, also the one with the rejected answer."""
        other = self.messages[: self.first_trained] + (self.rejected or [])
        return [self, replace(self, messages=other)] if self.rejected else [self]

    def to_bytes(self) -> bytes:
        """Return the bytes that order the documents and choose the held-out ones.

        A change moves both.
        """
        last = [self.options, "", self.rejected] if self.rejected else filter(None, [self.options])
        content = [self.messages, self.tools, self.first_trained, *last]
        text = json.dumps(content, ensure_ascii=False, default=str)
        if len(text) > limits.CHAT_CHARS or len(self.messages) > limits.CHAT_TURNS:
            raise UserError(
                f"{self.place}: a conversation has over {limits.CHAT_CHARS:,} characters or "
                f"{limits.CHAT_TURNS:,} turns; split it"
            )
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise UserError(
                f"{self.place}: {half} is half of a surrogate pair; remove it"
            ) from error

    @classmethod
    def from_bytes(cls, data: bytes) -> "Conversation":
        return cls(*json.loads(data))

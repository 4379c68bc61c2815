"""Tells the chosen answer of a preference pair from the prompt that it repeats."""

import re
from collections.abc import Mapping
from typing import Any

from moe_train.data.readers.json_values import decoded, is_filled
from moe_train.data.readers.marks import is_placeholder, truth
from moe_train.data.readers.turns import Message

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


def is_pair(cells: Mapping[str, Any]) -> bool:
    """Return whether `chosen` is an answer rather than a mark. Either may be "yes" or "1"."""
    chosen = cells.get("chosen")
    rejected = cells.get("rejected")
    if truth(chosen) is None and not is_placeholder(chosen):
        return is_filled(chosen)
    is_answered = is_filled(cells.get("completion")) or is_filled(cells.get("output"))
    return isinstance(chosen, str) and is_filled(rejected) and not is_answered


def transcript(text: str) -> list[Message]:
    """Return the turns of a text such as hh-rlhf's, and none for any other text."""
    before, *parts = _SPEAKER.split(text)
    speakers = parts[::2]
    words = parts[1::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return []
    return [{"role": s, "content": w.strip()} for s, w in zip(speakers, words, strict=True)]


def after_prompt(prompt: str, text: str) -> str | None:
    """Return the rest of a text that repeats the prompt, and then goes on with a new word."""
    prompt = prompt.strip()
    text = text.strip()
    rest = text.removeprefix(prompt)
    is_new = rest[:1].isspace() or (rest[:1].isalnum() and not prompt[-1:].isalnum())
    return rest.lstrip() if rest != text and is_new else None


def gist(messages: list[Message], place: str) -> list[object]:
    """Return what the turns say, without their ids, marks and other metadata."""

    def calls(message: Message) -> list[object]:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        return [(function["name"], decoded(function["arguments"], place)) for function in functions]

    return [(m["role"], m["content"].strip(), calls(m)) for m in messages]


def context_length(chosen: list[Message], rejected: list[Message], place: str) -> int:
    """Count the turns before the answer at which the two part, or else up to the user's last."""
    pairs = zip(gist(chosen, place), gist(rejected, place), strict=False)
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), None)
    if shared and chosen[shared]["role"] == "assistant":
        return shared
    return max((n + 1 for n, turn in enumerate(chosen[:-1]) if turn["role"] == "user"), default=0)

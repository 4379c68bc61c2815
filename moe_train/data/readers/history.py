"""Reads a row's earlier turns, and puts them before the later ones without repeating any."""

from itertools import takewhile
from typing import Any

from moe_train.data.readers.json_values import decoded
from moe_train.data.readers.preferences import gist, transcript
from moe_train.data.readers.turns import PLAIN, Message, TurnReader
from moe_train.errors import UserError


def read_history(cell: Any, reader: TurnReader, place: str) -> list[Message]:
    """Read a cell that holds a list of turns, or of pairs of a prompt and its answer."""
    items = decoded(cell, place) or []
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return reader.read(items, f"{place}, history")
    if not (isinstance(items, list) and all(isinstance(p, list) and len(p) == 2 for p in items)):
        raise UserError(
            f"{place}: history must be a list of turns, or of [prompt, answer] pairs; got "
            f"{cell!r:.60}. Mend it, or ignore its column as in data.rename.history=null"
        )
    texts = [text for pair in items for text in pair]
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return PLAIN.read(turns, f"{place}, history")


def continued_transcript(prompt: Any, answer: str) -> list[Message]:
    """Return the turns of a transcript that ends with the assistant's name, and its answer."""
    is_open = isinstance(prompt, str) and prompt.rstrip().endswith(":") and transcript(prompt)
    if not is_open or transcript(answer):
        return []
    return PLAIN.read(transcript(prompt + answer), "a transcript")


def joined_once(earlier: list[Message], later: list[Message], place: str) -> list[Message]:
    """Join two lists of turns. Those that both have come once, and a system turn comes first."""
    if not earlier:
        return later
    earlier_system, earlier = _after_system(earlier)
    system, later = _after_system(later)
    if not is_same(earlier_system, system, place):
        system = earlier_system + system
    if is_same(later[: len(earlier)], earlier, place):
        return system + later
    if earlier[-1]["role"] == "user" and is_same(earlier[-1:], later[:1], place):
        earlier = earlier[:-1]
    return system + earlier + later


def _after_system(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the system turns at the start, and the rest."""
    system = list(takewhile(is_system, turns))
    return system, turns[len(system) :]


def is_same(turns: list[Message], others: list[Message], place: str) -> bool:
    return gist(turns, place) == gist(others, place)


def is_system(turn: Message) -> bool:
    return turn["role"] in ("system", "developer")

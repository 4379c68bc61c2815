"""What every form of chat row has: a system prompt, earlier turns, tools and marks."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.history import (
    is_same,
    joined_once,
    read_history,
)
from moe_train.data.readers.json_values import decoded, is_filled, parsed
from moe_train.data.readers.marks import MARKS, forbidding, is_learnt, truth
from moe_train.data.readers.preferences import gist
from moe_train.data.readers.tally import Tally
from moe_train.data.readers.turns import (
    PLAIN,
    REASONING,
    Message,
    TurnReader,
    joined,
    refuse_media,
)
from moe_train.errors import UserError

LISTS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "input")
OPTIONS = "chat_template_kwargs"

Cells = dict[str, Any]  # a row's, by our names for them. A form takes out those that it uses


class ChatRow(ABC):
    """A row's cells, from which a subclass for each form takes the turns."""

    def __init__(
        self, cells: Cells, turns: TurnReader, tally: Tally, place: str, pairs: bool
    ) -> None:
        self._pairs = pairs
        self._rejected: list[Message] = []
        self._join = partial(joined_once, place=place)
        self._is_same = partial(is_same, place=place)
        self._cells = cells
        self._turns = turns
        self._remarks = tally.remarks
        self._place = place

    @abstractmethod
    def turns(self) -> tuple[list[Message], list[Message]]:
        """Return the turns that are only context, and those that follow them."""

    def conversation(self) -> Conversation:
        """Return the conversation, whether or not it has anything to learn."""
        refuse_media(self._cells, self._place)
        context, rest = self.turns()
        self._hand_out_marks(context + rest)
        context = joined(context)
        rest = joined(rest)
        messages = context + rest
        system = self._said("system", "system", self._cells.pop("system", None) or [])
        if gist(messages[: len(system)], self._place) == gist(system, self._place):
            system = []
        options = parsed(self._cells.pop(OPTIONS, None), OPTIONS, self._place) or {}
        if not isinstance(options, dict):
            raise UserError(f"{self._place}: {OPTIONS} must be an object; got {options!r:.60}")
        first_trained = len(system + context) if context else 0
        rejected = joined(self._rejected) or None
        tools = self._tools()
        return Conversation(system + messages, tools, first_trained, options, self._place, rejected)

    def read(self) -> Conversation | None:
        """Return the conversation, or None if its answers are all empty."""
        conversation = self.conversation()
        messages = conversation.messages
        rest = messages[conversation.first_trained :]
        if not self._mark_empty_answers(rest):
            return None
        if any(turn["role"] == "user" and not turn["content"].strip() for turn in messages):
            self._remarks["conversation(s) have an empty prompt, and are kept"] += 1
        rejected = conversation.rejected
        if rejected and (
            not self._mark_empty_answers(rejected)
            or gist(rejected, self._place) == gist(rest, self._place)
        ):
            self._remarks["pair(s) lack two different answers to one prompt, and are left out"] += 1
            return None
        return conversation

    def _prompt_column(self) -> list[Message]:
        cells = self._cells
        for name in ("prompt", "question"):
            if is_filled(cells.get(name)):
                return self._take(name, "user")
        return self._instruction() if cells.get("instruction") or cells.get("input") else []

    def _new_prompt(self, listed: list[Message]) -> list[Message]:
        """Return the prompt beside a list of turns, unless it repeats one of them.

        It takes no cell.
        """
        cells = dict(self._cells)
        asked = self._prompt_column()
        self._cells.update(cells)
        users = [turn["content"].strip() for turn in listed if turn["role"] == "user"]
        words = asked[-1]["content"].strip() if asked else ""
        is_repeated = any(words in text or (text and text in words) for text in users)
        return [] if is_repeated else asked

    def _listed(self) -> list[Message]:
        name = next(name for name in LISTS if is_filled(self._cells.get(name)))
        listed = parsed(self._cells.pop(name), "the conversation", self._place)
        return self._turns.read([] if listed is None else listed, self._place)

    def _history(self) -> list[Message]:
        """Return the earlier turns that stand in a column of their own."""
        listed = read_history(self._cells.pop("history", None), self._turns, self._place)
        return listed or self._turns_in("context")

    def _turns_in(self, name: str) -> list[Message]:
        """Take a column's turns. If it holds anything else, it stays unused."""
        items = decoded(self._cells.get(name), self._place)
        if not (isinstance(items, list) and any(map(self._turns.is_turn, items))):
            return []
        del self._cells[name]
        return self._turns.read(items, f"{self._place}, {name}")

    def _instruction(self) -> list[Message]:
        """Take the instruction and its input, which Dolly calls `context`."""
        has_context = isinstance(self._cells.get("context"), str) and "input" not in self._cells
        names = "instruction", "context" if has_context else "input"
        parts = {name: self._cells.pop(name, None) for name in names}
        for name, part in parts.items():
            if is_filled(part) and not isinstance(part, str):
                raise UserError(f"{self._place}: {name} must be text; got {part!r:.60}")
        text = "\n\n".join(part for part in parts.values() if part and part.strip())
        return PLAIN.read([{"role": "user", "content": text}], self._place)

    def _take(self, name: str, role: str) -> list[Message]:
        return self._said(name, role, self._cells.pop(name))

    def _said(self, name: str, role: str, cell: Any) -> list[Message]:
        """Return the turns of a column's text, turn or list of turns."""
        place = f"{self._place}, {name}"
        if isinstance(cell, str):
            if (turns := self._turns.spelt_in(cell, place)) is None:
                return PLAIN.read([{"role": role, "content": cell}], place)
            return self._turns.read(turns, place)
        if not isinstance(cell, dict | list):
            raise UserError(
                f"{self._place}: {name} must be text or a list of turns; got {cell!r:.60}"
            )
        return self._turns.read([cell] if isinstance(cell, dict) else cell, place)

    def _tools(self) -> Any:
        tools, functions = (
            parsed(self._cells.pop(name, None), name, self._place) or []
            for name in ("tools", "functions")
        )
        tools, functions = (x if isinstance(x, list) else [x] for x in (tools, functions))
        tools = [parsed(tool, "a tool", self._place) for tool in tools]
        if not all(isinstance(tool, dict) for tool in tools + functions):
            raise UserError(f"{self._place}: tools must be a list of objects")
        return (
            tools + [{"type": "function", "function": function} for function in functions] or None
        )

    def _hand_out_marks(self, turns: list[Message]) -> None:
        """Mark the turns from any column with a mark for each turn, or for each answer."""
        answers = [turn for turn in turns if turn["role"] == "assistant"]
        for name in sorted(self._cells.keys() & MARKS):
            if not isinstance(marks := decoded(self._cells[name], self._place), list):
                continue
            if marked := next(
                (group for group in (turns, answers) if len(group) == len(marks)), None
            ):
                del self._cells[name]
                for turn, mark in zip(marked, marks, strict=True):
                    if turn["role"] == "assistant":
                        self._turns.mark_check.check(name, mark, self._place, name)
                    if mark is not None and name not in forbidding(turn):
                        turn[name] = mark
            elif "input_ids" not in self._cells and any(forbidding({name: m}) for m in marks):
                raise UserError(
                    f"{self._place}: {name} has {len(marks)} mark(s) for {len(turns)} turn(s), "
                    f"{len(answers)} of them the assistant's; give one for each, or set "
                    f"data.rename.{name}=null"
                )

    def _mark_empty_answers(self, turns: list[Message]) -> bool:
        """Keep empty answers from teaching the model to stop at once.

        Return whether another is left.
        """
        answers = [turn for turn in turns if turn["role"] == "assistant" and is_learnt(turn)]
        if not (empty := [*filter(_is_empty, answers)]):
            return True
        for turn in empty:
            turn["train"] = False
        if len(empty) < len(answers):
            self._remarks["conversation(s) have an empty answer, which is not learnt"] += 1
        else:
            self._remarks["row(s) have only an empty answer, and are left out"] += 1
        return len(empty) < len(answers)


def _is_empty(answer: Message) -> bool:
    """Return whether an answer is empty, and not marked with `train` as one that is meant."""
    has_more = any(answer.get(key) for key in ("tool_calls", *REASONING))
    return not (answer["content"].strip() or has_more or truth(answer.get("train")))

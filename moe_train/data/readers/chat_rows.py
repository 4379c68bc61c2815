"""Rows that hold a conversation, in the forms in which datasets are published."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile
from typing import Any, NamedTuple

from moe_train import limits
from moe_train.data.readers.history import (
    continued_transcript,
    is_same,
    is_system,
    joined_once,
    read_history,
)
from moe_train.data.readers.json_values import decoded, is_filled, parsed
from moe_train.data.readers.marks import MARKS, forbidding, is_learnt, truth
from moe_train.data.readers.preferences import after_prompt, context_length, gist, transcript
from moe_train.data.readers.tally import Tally
from moe_train.data.readers.turns import (
    MEDIA,
    PLAIN,
    REASONING,
    Message,
    TurnReader,
    joined,
    refuse_media,
)
from moe_train.errors import UserError

Cells = dict[str, Any]  # a row's, by our names for them. A form takes out those that it uses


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
        """Itself and, of a pair, then the conversation with the rejected answer."""
        other = self.messages[: self.first_trained] + (self.rejected or [])
        return [self, replace(self, messages=other)] if self.rejected else [self]

    def to_bytes(self) -> bytes:
        """These order the documents and choose the held-out ones, so a change moves both."""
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


class ChatRow:
    """Each form's method gives the turns that are only context, and those that follow."""

    def __init__(
        self, cells: Cells, turns: TurnReader, tally: Tally, place: str, pairs: bool
    ) -> None:
        self._pairs = pairs
        self._rejected: list[Message] = []
        self._join = partial(joined_once, place=place)
        self._is_same = partial(is_same, place=place)
        self._cells, self._turns, self._remarks, self._place = cells, turns, tally.remarks, place

    def read(self, form: "Form") -> Conversation | None:
        """None if its answers are all empty."""
        refuse_media(self._cells, self._place)
        context, rest = form.turns(self)
        self._hand_out_marks(context + rest)
        context, rest = joined(context), joined(rest)
        messages = context + rest
        system = self._said("system", "system", self._cells.pop("system", None) or [])
        if gist(messages[: len(system)], self._place) == gist(system, self._place):
            system = []
        options = parsed(self._cells.pop(_OPTIONS, None), _OPTIONS, self._place) or {}
        if not isinstance(options, dict):
            raise UserError(f"{self._place}: {_OPTIONS} must be an object; got {options!r:.60}")
        first_trained, tools = len(system + context) if context else 0, self._tools()
        if not self._mark_empty_answers(rest):
            return None
        if any(turn["role"] == "user" and not turn["content"].strip() for turn in messages):
            self._remarks["conversation(s) have an empty prompt, and are kept"] += 1
        rejected = joined(self._rejected) or None
        if rejected and (
            not self._mark_empty_answers(rejected)
            or gist(rejected, self._place) == gist(rest, self._place)
        ):
            self._remarks["pair(s) lack two different answers to one prompt, and are left out"] += 1
            return None
        return Conversation(system + messages, tools, first_trained, options, self._place, rejected)

    def whole(self) -> tuple[list[Message], list[Message]]:
        """Beside a prompt and an answer that it lacks, a list has only the earlier turns."""
        history, listed = self._history(), self._listed()
        name = next((n for n in ("completion", "output") if is_filled(self._cells.get(n))), None)
        if name and listed and not self._has_answer(listed, self._cells[name]):
            asked = self._new_prompt(listed)
            if asked or listed[-1]["role"] != "assistant":
                for used in _PROMPTS:
                    self._cells.pop(used, None)
                return self._join(history, listed + asked), self._take(name, "assistant")
        turns = self._join(history, listed)
        if len(turns) == len(listed):
            return [], turns
        earlier = len(turns) - len([*dropwhile(is_system, listed)])
        return turns[:earlier], turns[earlier:]

    def completion(self) -> tuple[list[Message], list[Message]]:
        history, prompt, answer = self._history(), self._cells["prompt"], self._cells["completion"]
        if isinstance(answer, str) and (turns := continued_transcript(prompt, answer)):
            del self._cells["prompt"], self._cells["completion"]
            return self._join(history, turns[:-1]), turns[-1:]
        asked, rest = self._take("prompt", "user"), self._take("completion", "assistant")
        if len(rest) > len(asked) and self._is_same(rest[: len(asked)], asked):
            rest = rest[len(asked) :]
        return self._join(history, asked), rest

    def alpaca(self) -> tuple[list[Message], list[Message]]:
        asked = self._join(self._history(), self._instruction())
        return [], asked + self._take("output", "assistant")

    def preference(self) -> tuple[list[Message], list[Message]]:
        cells, history = self._cells, self._history()
        name = next(name for name in _CHOSEN if is_filled(cells.get(name)))
        chosen = self._side(name)
        other = "rejected"
        if self._pairs and name == "preferred_output":
            other = "non_preferred_output"
        rejected = self._side(other) if is_filled(cells.get(other)) else []
        del cells[name]
        if not chosen or chosen[0]["role"] in ("assistant", "tool"):
            context = self._join(history, self._prompt())
            if gist(context[-len(chosen) :], self._place) == gist(chosen, self._place):
                context = context[: -len(chosen)]
            if not context or context[-1]["role"] == "assistant":
                raise UserError(
                    f"{self._place}: the chosen answer needs a prompt, or a conversation that "
                    f"ends before it, also if it has been through a chat template. "
                    f"data.text_field={name} would train on it as plain text, "
                    "and so learn any words of the user's in it too"
                )
            self._cut_repeated(context[-1]["content"], chosen, rejected)
            earlier = []
        else:
            length = context_length(chosen, rejected, self._place)
            context, chosen = chosen[:length], chosen[length:]
            earlier = self._join(history, self._leading_to(context))
        if self._pairs and other in cells:
            del cells[other]
            self._rejected = self._after(context, rejected) or [
                {"role": "assistant", "content": ""}
            ]
        context = self._join(earlier, context)
        if self._pairs or any(message["role"] == "assistant" for message in context):
            return context, chosen
        return [], context + chosen

    def _leading_to(self, context: list[Message]) -> list[Message]:
        """The turns in `prompt`, unless they end with another question than the pair's own."""
        turns = self._turns_in("prompt")
        is_asked = turns and turns[-1]["role"] == "user"
        is_other = is_asked and not self._is_same(turns[-1:], context[-1:])
        return [] if is_other else turns

    def _after(self, context: list[Message], rejected: list[Message]) -> list[Message]:
        """The rejected answer, which may come with its conversation. None to another prompt."""
        if not rejected or rejected[0]["role"] in ("assistant", "tool"):
            return rejected
        if gist(rejected[: len(context)], self._place) != gist(context, self._place):
            return []
        return rejected[len(context) :]

    def _side(self, name: str) -> list[Message]:
        """One of a pair. It may be a transcript, or go on with the transcript in its prompt."""
        text, prompt = self._cells[name], self._cells.get("prompt") or ""
        if isinstance(text, str) and isinstance(prompt, str):
            if turns := continued_transcript(prompt, text):
                return turns
            if prompt.strip() in text and (turns := transcript(text)):
                return PLAIN.read(turns, self._place)
        return self._said(name, "assistant", text)

    def _cut_repeated(self, prompt: str, chosen: list[Message], rejected: list[Message]) -> None:
        """An answer may echo its prompt, so that must be so of the rejected one too."""
        rests = [after_prompt(prompt, side[0]["content"]) for side in (chosen, rejected) if side]
        if chosen and all(rests):
            for side, rest in zip((chosen, rejected), rests, strict=False):
                side[0]["content"] = rest
            self._remarks["chosen answer(s) begin with their prompt, which is cut off"] += 1

    def _prompt(self) -> list[Message]:
        cells = self._cells
        request = decoded(cells.get("input"), self._place)
        if isinstance(request, dict) and "messages" in request:  # OpenAI's
            del cells["input"]
            cells |= request
        if not any(is_filled(cells.get(name)) for name in LISTS):
            return self._prompt_column()
        listed = self._listed()
        if asked := self._new_prompt(listed):
            for used in _PROMPTS:
                cells.pop(used, None)
        return listed + asked

    def _prompt_column(self) -> list[Message]:
        cells = self._cells
        for name in ("prompt", "question"):
            if is_filled(cells.get(name)):
                return self._take(name, "user")
        return self._instruction() if cells.get("instruction") or cells.get("input") else []

    def _new_prompt(self, listed: list[Message]) -> list[Message]:
        """The prompt beside a list of turns, unless it repeats one of them. It takes no cell."""
        cells = dict(self._cells)
        asked = self._prompt_column()
        self._cells.update(cells)
        users = [turn["content"].strip() for turn in listed if turn["role"] == "user"]
        words = asked[-1]["content"].strip() if asked else ""
        is_repeated = any(words in text or (text and text in words) for text in users)
        return [] if is_repeated else asked

    def _has_answer(self, listed: list[Message], answer: Any) -> bool:
        """Whether the list ends with that answer already, or it is no answer at all."""
        if not isinstance(answer, str | list):
            return True
        last = listed[-1]
        return last["role"] == "assistant" and str(answer).strip() in last["content"]

    def _listed(self) -> list[Message]:
        name = next(name for name in LISTS if is_filled(self._cells.get(name)))
        listed = parsed(self._cells.pop(name), "the conversation", self._place)
        return self._turns.read([] if listed is None else listed, self._place)

    def _history(self) -> list[Message]:
        """The earlier turns that stand in a column of their own."""
        listed = read_history(self._cells.pop("history", None), self._turns, self._place)
        return listed or self._turns_in("context")

    def _turns_in(self, name: str) -> list[Message]:
        """Those of a column that may hold turns. If it holds anything else, it stays unused."""
        items = decoded(self._cells.get(name), self._place)
        if not (isinstance(items, list) and any(map(self._turns.is_turn, items))):
            return []
        del self._cells[name]
        return self._turns.read(items, f"{self._place}, {name}")

    def _instruction(self) -> list[Message]:
        """Dolly's name for the input is `context`."""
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
        """From a column's text, turn or list of turns."""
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
        return tools + [{"type": "function", "function": own} for own in functions] or None

    def _hand_out_marks(self, turns: list[Message]) -> None:
        """From a column with a mark for each turn, or for each of the assistant's."""
        answers = [turn for turn in turns if turn["role"] == "assistant"]
        for name in sorted(self._cells.keys() & MARKS):
            if not isinstance(marks := decoded(self._cells[name], self._place), list):
                continue
            if marked := next((own for own in (turns, answers) if len(own) == len(marks)), None):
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
        """They would teach the model to stop at once. False if no other answer is left."""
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


class Form(NamedTuple):
    name: str
    columns: tuple[str, ...]
    turns: Callable[[ChatRow], tuple[list[Message], list[Message]]]


def _is_empty(answer: Message) -> bool:
    """Unless it is marked with `train`, as one that is meant."""
    has_more = any(answer.get(key) for key in ("tool_calls", *REASONING))
    return not (answer["content"].strip() or has_more or truth(answer.get("train")))


LISTS = ("messages", "conversations", "conversation")
_CHOSEN = ("chosen", "preferred_output")
_PROMPTS = ("prompt", "question", "instruction", "input")
# Other names of columns, which match in any letter case.
ALIASES = {
    "history": (
        r"(chat|conv|conversation|message|dialog|dialogue|turn)s?[_ -]?history"
        r"|(previous|prev|prior|past|earlier|context|history)[_ -]?(turns|messages|conversation)"
    ),
    "system": r"system[_ -]?(prompt|message)",
}
_OPTIONS = "chat_template_kwargs"

# In the order in which a row is tried.
FORMS = (
    *(Form("preference pairs, chosen answer", (name,), ChatRow.preference) for name in _CHOSEN),
    Form("messages", ("messages",), ChatRow.whole),
    *(Form("ShareGPT", (name,), ChatRow.whole) for name in LISTS[1:]),
    Form("prompt and completion", ("prompt", "completion"), ChatRow.completion),
    Form("Alpaca", ("instruction", "output"), ChatRow.alpaca),
)
COLUMNS = {
    *(column for form in FORMS for column in form.columns),
    *("system", "tools", "functions", _OPTIONS, "input", "history", "context", "question"),
    *("rejected", "non_preferred_output"),
    *MARKS,
    *MEDIA,
}

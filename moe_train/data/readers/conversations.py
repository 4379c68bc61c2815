"""Rows that hold a conversation, in the forms in which datasets are published."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moe_train import limits
from moe_train.data.readers.json_values import parsed
from moe_train.data.readers.marks import MARKS, is_learnt, truth
from moe_train.data.readers.turns import MEDIA, Message, Renaming, read_turns, refuse_media
from moe_train.errors import UserError

Cells = dict[str, Any]  # a row's, by our names for them. A form takes out those that it uses


@dataclass
class Conversation:
    messages: list[Message]
    tools: Any = None
    first_trained: int = 0  # assistant turns before this one are only context
    options: dict[str, Any] = field(default_factory=dict)  # the row's chat_template_kwargs
    place: str = ""  # for errors. It is not part of the content

    def size(self) -> int:
        return sum(len(message["content"]) for message in self.messages)

    def to_bytes(self) -> bytes:
        """These order the documents and choose the held-out ones, so a change moves both."""
        content = [self.messages, self.tools, self.first_trained, *filter(None, [self.options])]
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

    def __init__(self, cells: Cells, renaming: Renaming, place: str) -> None:
        self._cells, self._renaming, self._place = cells, renaming, place

    def read(self, form: "Form") -> Conversation | None:
        """None if the row is marked as not to be learnt."""
        refuse_media(self._cells, self._place)
        context, rest = form.turns(self)
        messages = context + rest
        if not self._take_marks(messages):
            return None
        system = self._said("system", self._cells.pop("system", None) or [])
        if messages[: len(system)] == system:
            system = []
        options = parsed(self._cells.pop(_OPTIONS, None), _OPTIONS, self._place) or {}
        if not isinstance(options, dict):
            raise UserError(f"{self._place}: {_OPTIONS} must be an object; got {options!r:.60}")
        first_trained = len(system + context) if context else 0
        return Conversation(system + messages, self._tools(), first_trained, options, self._place)

    def whole(self) -> tuple[list[Message], list[Message]]:
        name = next(name for name in _LISTS if is_filled(self._cells.get(name)))
        listed = parsed(self._cells.pop(name), "the conversation", self._place)
        return [], read_turns([] if listed is None else listed, self._renaming, self._place)

    def completion(self) -> tuple[list[Message], list[Message]]:
        prompt, completion = self._cells.pop("prompt"), self._cells.pop("completion")
        return self._said("user", prompt), self._said("assistant", completion)

    def alpaca(self) -> tuple[list[Message], list[Message]]:
        return [], self._instruction() + self._said("assistant", self._cells.pop("output"))

    def preference(self) -> tuple[list[Message], list[Message]]:
        cells = self._cells
        name = next(name for name in _CHOSEN if is_filled(cells.get(name)))
        chosen = self._said("assistant", cells.pop(name))
        if chosen[0]["role"] in ("assistant", "tool"):
            context = self._prompt()
            if context[-len(chosen) :] == chosen:
                context = context[: -len(chosen)]
            if not context or context[-1]["role"] == "assistant":
                raise UserError(
                    f"{self._place}: the chosen answer needs a prompt, or a conversation that "
                    "ends before it. To train on it as plain text, set data.text_field=chosen"
                )
        else:  # it repeats the prompt, which is what it shares with the rejected one
            rejected = self._said("assistant", cells.get("rejected") or chosen)
            same = [one == other for one, other in zip(chosen[:-1], rejected, strict=False)]
            shared = [*same, False].index(False)
            context, chosen = chosen[:shared], chosen[shared:]
        if any(message["role"] == "assistant" for message in context):
            return context, chosen
        return [], context + chosen

    def _prompt(self) -> list[Message]:
        cells = self._cells
        if isinstance(cells.get("input"), dict):  # OpenAI's: a request
            cells |= cells.pop("input")
        if any(is_filled(cells.get(name)) for name in _LISTS):
            return self.whole()[1]
        for name in ("prompt", "question"):
            if is_filled(cells.get(name)):
                return self._said("user", cells.pop(name))
        return self._instruction() if cells.get("instruction") or cells.get("input") else []

    def _instruction(self) -> list[Message]:
        pairs = parsed(self._cells.pop("history", None), "history", self._place) or []
        if not (
            isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)
        ):
            raise UserError(f"{self._place}: history must be a list of [prompt, answer] pairs")
        parts = [self._cells.pop(name, None) or "" for name in ("instruction", "input")]
        if not all(isinstance(part, str) for part in parts):
            raise UserError(f"{self._place}: instruction and input must be text")
        texts = [text for pair in pairs for text in pair]
        texts.append("\n\n".join(filter(str.strip, parts)))
        turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        return read_turns(turns, {}, self._place)

    def _said(self, role: str, cell: Any) -> list[Message]:
        """From a text, a turn or a list of turns. A table has the last two as JSON."""
        if isinstance(cell, str) and cell.lstrip("[{ \n").startswith(('"role":', '"from":')):
            is_json = cell.rstrip().endswith(("}", "]"))
            cell = parsed(cell, "a list of turns", self._place) if is_json else cell
        if isinstance(cell, str):
            return read_turns([{"role": role, "content": cell}], {}, self._place)
        return read_turns([cell] if isinstance(cell, dict) else cell, self._renaming, self._place)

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

    def _take_marks(self, messages: list[Message]) -> bool:
        """Whether to learn the row. A list with a mark for each turn is handed to the turns."""
        marks = {name: self._cells[name] for name in self._cells.keys() & MARKS}
        if truth(label := marks.get("label")) is False and str(label).strip()[0] == "0":
            raise UserError(
                f"{self._place}: label is 0, which may be a class or mark a bad answer; set "
                "data.rename.label=null to learn such rows, or data.rename.label=train not to"
            )
        for name, mark in marks.items():
            if isinstance(mark, list) and len(mark) == len(messages):
                for message, own in zip(messages, self._cells.pop(name), strict=True):
                    message[name] = own
            elif truth(mark) is not None:
                del self._cells[name]
        return is_learnt(marks)


class Form(NamedTuple):
    name: str
    columns: tuple[str, ...]
    turns: Callable[[ChatRow], tuple[list[Message], list[Message]]]


def is_filled(cell: Any) -> bool:
    return cell not in (None, "", [])


_LISTS = ("messages", "conversations", "conversation")
_CHOSEN = ("chosen", "preferred_output")
_OPTIONS = "chat_template_kwargs"

# In the order in which a row is tried.
FORMS = (
    *(Form("preference pairs, chosen answer", (name,), ChatRow.preference) for name in _CHOSEN),
    Form("messages", ("messages",), ChatRow.whole),
    *(Form("ShareGPT", (name,), ChatRow.whole) for name in _LISTS[1:]),
    Form("prompt and completion", ("prompt", "completion"), ChatRow.completion),
    Form("Alpaca", ("instruction", "output"), ChatRow.alpaca),
)
COLUMNS = {
    *(column for form in FORMS for column in form.columns),
    *("system", "tools", "functions", _OPTIONS, "input", "history", "question", "rejected"),
    *MARKS,
    *MEDIA,
}

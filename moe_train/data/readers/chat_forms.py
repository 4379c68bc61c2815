"""The forms in which datasets of conversations are published."""

from itertools import dropwhile
from typing import Any, NamedTuple

from moe_train.data.readers.chat_rows import LISTS, OPTIONS, PROMPTS, ChatRow
from moe_train.data.readers.history import (
    continued_transcript,
    is_system,
)
from moe_train.data.readers.json_values import decoded, is_filled
from moe_train.data.readers.marks import MARKS
from moe_train.data.readers.preferences import after_prompt, context_length, gist, transcript
from moe_train.data.readers.turns import (
    MEDIA,
    PLAIN,
    Message,
)
from moe_train.errors import UserError

_CHOSEN = ("chosen", "preferred_output")


class ListRow(ChatRow):
    """A list of turns."""

    def turns(self) -> tuple[list[Message], list[Message]]:
        """Return the list.

        Beside a prompt and an answer that it lacks, it has only the earlier turns.
        """
        history = self._history()
        listed = self._listed()
        name = next((n for n in ("completion", "output") if is_filled(self._cells.get(n))), None)
        if name and listed and not self._has_answer(listed, self._cells[name]):
            asked = self._new_prompt(listed)
            if asked or listed[-1]["role"] != "assistant":
                for used in PROMPTS:
                    self._cells.pop(used, None)
                return self._join(history, listed + asked), self._take(name, "assistant")
        turns = self._join(history, listed)
        if len(turns) == len(listed):
            return [], turns
        earlier = len(turns) - len([*dropwhile(is_system, listed)])
        return turns[:earlier], turns[earlier:]

    def _has_answer(self, listed: list[Message], answer: Any) -> bool:
        """Return whether the list ends with that answer already, or it is no answer at all."""
        if not isinstance(answer, str | list):
            return True
        last = listed[-1]
        return last["role"] == "assistant" and str(answer).strip() in last["content"]


class CompletionRow(ChatRow):
    """A prompt and its completion."""

    def turns(self) -> tuple[list[Message], list[Message]]:
        history = self._history()
        prompt = self._cells["prompt"]
        answer = self._cells["completion"]
        if isinstance(answer, str) and (turns := continued_transcript(prompt, answer)):
            del self._cells["prompt"], self._cells["completion"]
            return self._join(history, turns[:-1]), turns[-1:]
        asked = self._take("prompt", "user")
        rest = self._take("completion", "assistant")
        if len(rest) > len(asked) and self._is_same(rest[: len(asked)], asked):
            rest = rest[len(asked) :]
        return self._join(history, asked), rest


class AlpacaRow(ChatRow):
    """An instruction, perhaps an input, and an output."""

    def turns(self) -> tuple[list[Message], list[Message]]:
        asked = self._join(self._history(), self._instruction())
        return [], asked + self._take("output", "assistant")


class PairRow(ChatRow):
    """A chosen and a rejected answer, with their prompt beside them or within each."""

    def turns(self) -> tuple[list[Message], list[Message]]:
        cells = self._cells
        history = self._history()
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
            context = chosen[:length]
            chosen = chosen[length:]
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
        """Return the turns in `prompt`, unless they end with a question that is not the pair's."""
        turns = self._turns_in("prompt")
        is_asked = turns and turns[-1]["role"] == "user"
        is_other = is_asked and not self._is_same(turns[-1:], context[-1:])
        return [] if is_other else turns

    def _after(self, context: list[Message], rejected: list[Message]) -> list[Message]:
        """Return the rejected answer alone, or nothing if it has another prompt."""
        if not rejected or rejected[0]["role"] in ("assistant", "tool"):
            return rejected
        if gist(rejected[: len(context)], self._place) != gist(context, self._place):
            return []
        return rejected[len(context) :]

    def _side(self, name: str) -> list[Message]:
        """Return one side of a pair.

        It may be a transcript, or go on with the one in its prompt.
        """
        text = self._cells[name]
        prompt = self._cells.get("prompt") or ""
        if isinstance(text, str) and isinstance(prompt, str):
            if turns := continued_transcript(prompt, text):
                return turns
            if prompt.strip() in text and (turns := transcript(text)):
                return PLAIN.read(turns, self._place)
        return self._said(name, "assistant", text)

    def _cut_repeated(self, prompt: str, chosen: list[Message], rejected: list[Message]) -> None:
        """Cut the prompt off the answers, if both begin with it. One alone may be an echo."""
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
            for used in PROMPTS:
                cells.pop(used, None)
        return listed + asked


class ChatForm(NamedTuple):
    name: str
    columns: tuple[str, ...]  # that a row must have
    row_class: type[ChatRow]


# In the order in which a row is tried.
FORMS = (
    *(ChatForm("preference pairs, chosen answer", (name,), PairRow) for name in _CHOSEN),
    ChatForm("messages", ("messages",), ListRow),
    *(ChatForm("ShareGPT", (name,), ListRow) for name in LISTS[1:]),
    ChatForm("prompt and completion", ("prompt", "completion"), CompletionRow),
    ChatForm("Alpaca", ("instruction", "output"), AlpacaRow),
)
COLUMNS = {
    *(column for form in FORMS for column in form.columns),
    *("system", "tools", "functions", OPTIONS, "input", "history", "context", "question"),
    *("rejected", "non_preferred_output"),
    *MARKS,
    *MEDIA,
}
# Other names of columns, which match in any letter case.
ALIASES = {
    "history": (
        r"(chat|conv|conversation|message|dialog|dialogue|turn)s?[_ -]?history"
        r"|(previous|prev|prior|past|earlier|context|history)[_ -]?(turns|messages|conversation)"
    ),
    "system": r"system[_ -]?(prompt|message)",
}

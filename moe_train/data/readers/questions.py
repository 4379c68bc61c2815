"""Reads rows as questions to put to a model: in any form that training takes, or a prompt alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moe_train.data.readers.chat_forms import ListRow
from moe_train.data.readers.chat_rows import LISTS, Cells, ChatRow
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.history import continued_transcript
from moe_train.data.readers.json_values import decoded, is_filled
from moe_train.data.readers.marks import is_learnt
from moe_train.data.readers.rows import (
    ANSWER,
    TEXT,
    Records,
    RowReader,
    cell_text,
    match_field,
    not_a_row,
)
from moe_train.data.readers.token_rows import Tokens, read_tokens
from moe_train.data.readers.turns import Message, looks_like_turns
from moe_train.errors import UserError

_PROMPTS = ("prompt", "question", "instruction")


class Question(NamedTuple):
    """A row's prompt, and the answer that was held back from it, before any tokenizer."""

    prompt: str | Conversation | list[int]  # a text to continue, turns to answer, or token ids
    answer: str | list[int] | None = None
    string: str | None = None  # the prompt, if its one turn was given as a string
    record: Mapping[str, Any] = {}  # the row as its file has it, without the ignored columns
    columns: Mapping[str, Any] = {}  # the same, with any answer of its own named `answer`
    place: str = "the prompt"


class _UnansweredRow(ChatRow):
    """A prompt without a completion, perhaps after earlier turns."""

    def turns(self) -> tuple[list[Message], list[Message]]:
        history = self._history()
        if transcript := continued_transcript(self._cells.get("prompt"), ""):
            return [], self._join(history, transcript)
        has_list = any(is_filled(self._cells.get(name)) for name in LISTS)
        listed = self._listed() if has_list else []
        asked = self._new_prompt(listed) if listed else self._prompt_column()
        return [], self._join(history, listed + asked)


class QuestionReader(RowReader):
    """Reads one source's rows. Unlike training, it keeps every row, and every column."""

    def select(self, names: list[str], place: str) -> list[str]:
        if not self.wanted(names):
            raise self._lacking(names, place)
        kept = [name for name in names if name.strip() and self._target(name) is not None]
        if repeated := next((name for name in kept if names.count(name) > 1), None):
            raise UserError(
                f"{place}: more than one column is named {repeated!r}; rename the others"
            )
        return kept

    def questions(self, records: Records) -> Iterator[Question]:
        for record, place in records:
            if isinstance(record, str):
                record = {"prompt": record}
            if not isinstance(record, dict):
                raise not_a_row(record, place)
            found = self._columns(tuple(record))
            if not found:
                raise self._lacking(list(record), place)
            question = self._question({ours: record[name] for ours, name in found.items()}, place)
            kept = {name: cell for name, cell in record.items() if self._target(name) is not None}
            yield question._replace(record=kept, columns=self._with_answer(kept), place=place)

    def _question(self, cells: Cells, place: str) -> Question:
        form, text = self._form_or_text(cells, place)
        is_answered = any(is_filled(cells.get(name)) for name in ("completion", "output"))
        is_list = form is not None and form.row_class is ListRow
        is_named_text = is_filled(text) and self.field != "text"
        row_class: type[ChatRow]
        if form and not (is_list and is_filled(cells.get("prompt")) and not is_answered):
            row_class = form.row_class
        elif any(is_filled(cells.get(name)) for name in _PROMPTS) and not is_named_text:
            row_class = _UnansweredRow
        elif is_filled(text):
            return Question(cell_text(text, self.field, place))
        elif is_filled(cells.get("input_ids")):
            return _from_tokens(read_tokens(cells, place), place)
        else:
            raise _no_prompt(place)
        if row_class is not ListRow and not is_answered:  # an empty cell of a table
            cells |= {name: "" for name in ("completion", "output") if name in cells}
        given = next((cells[name] for name in _PROMPTS if is_filled(cells.get(name))), None)
        is_string = not is_list and isinstance(given, str) and not looks_like_turns(given)
        row = row_class(cells, self._turns, self.tally, place, pairs=False)
        return _from_conversation(row.conversation(), is_string, is_learnt(cells))

    def _with_answer(self, record: dict[str, Any]) -> dict[str, Any]:
        renamed = (name for name in record if self._target(name) == ANSWER)
        unrenamed = (name for name in record if not self._target(name))
        name = next(renamed, None) or match_field(unrenamed, ANSWER)
        others = {key: cell for key, cell in record.items() if key != ANSWER}
        return others | {ANSWER: record[name]} if name else others

    def _target(self, name: str) -> str | None:
        """Return what a column is renamed to: "" if it is not, and None if it is ignored."""
        target: str | None = self._renaming.get(name.strip().lower(), "")
        return target

    def _find_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        found = self._known_columns(names)
        return found if found.keys() & {*_PROMPTS, TEXT} else super()._find_columns(names)

    def _lacking(self, names: list[str], place: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in names[:40]) or "none"
        example = names[0].strip()[:40] if len(names) == 1 else "FIELD"
        return UserError(
            f"{place}: no field 'prompt', conversation or {self.field!r}; the fields found are "
            f"{listed}. Name the one that holds the prompt, as in data.rename.{example}=prompt"
        )


def _from_conversation(conversation: Conversation, is_string: bool, is_good: bool) -> Question:
    """Hold back the last answer. One that is marked as not to be learnt is no answer to expect."""
    conversation.to_bytes()  # which refuses what is too long, or is not Unicode
    messages = conversation.messages
    answer = None
    if messages and messages[-1]["role"] == "assistant":
        *messages, last = messages
        if is_good and is_learnt(last):
            answer = _answer_in(last, conversation.place) or None
    if not any(turn["content"].strip() for turn in messages):
        raise _no_prompt(conversation.place)
    is_bare = len(messages) == 1 and not (conversation.tools or conversation.options)
    string = messages[0]["content"] if is_string and is_bare else None
    return Question(replace(conversation, messages=messages), answer, string)


def _answer_in(turn: Message, place: str) -> str:
    """Return a turn's text or, if it calls tools, the list of its calls as JSON."""
    functions = [call["function"] for call in turn.get("tool_calls") or []]
    calls = [{"name": f["name"], "arguments": decoded(f["arguments"], place)} for f in functions]
    return json.dumps(calls, ensure_ascii=False, default=str) if calls else str(turn["content"])


def _from_tokens(documents: list[Tokens], place: str) -> Question:
    """Hold back the last run of tokens that is learnt, unless all are."""
    if len(documents) != 1 or not len(documents[0].ids):
        raise UserError(f"{place}: input_ids must hold one document; give each a row of its own")
    [tokens] = documents
    ids = tokens.ids.tolist()
    starts = 2 + np.flatnonzero(tokens.trained[2:] & ~tokens.trained[1:-1])
    if not len(starts):
        return Question(ids)
    start = starts[-1]
    return Question(ids[:start], tokens.ids[start:][tokens.trained[start:]].tolist())


def _no_prompt(place: str) -> UserError:
    return UserError(f"{place}: the prompt is empty; fill it in, or remove the row")

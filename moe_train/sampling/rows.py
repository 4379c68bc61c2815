"""Rows for sampling: read as training reads them, and encoded as training encodes a prompt."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.chat.template import with_plain_template
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.history import is_system
from moe_train.data.readers.json_values import is_filled
from moe_train.data.readers.questions import Question, QuestionReader
from moe_train.data.readers.rows import ANSWER
from moe_train.data.readers.tally import Tally
from moe_train.data.readers.turns import Message
from moe_train.data.sources import TextSource
from moe_train.data.tokenizer import vocabulary_size
from moe_train.errors import UserError
from moe_train.objectives.writer import WindowWriter, Writer
from moe_train.sampling.records import Prompt
from moe_train.sampling.sampler import check_prompt

logger = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """One completion, with the row that it answers, as a reward takes it."""

    prompt: str | list[Message]
    text: str
    ids: Sequence[int]  # with the end token, if it wrote one
    columns: Mapping[str, Any]  # the row's others, such as `answer`
    place: str  # the row's file and line
    is_cut_off: bool = False


class PromptRow(NamedTuple):
    """A row that is ready to be completed."""

    number: int  # with the seed, it decides the row's samples
    ids: list[int]
    asked: str | Conversation | list[int]  # what the ids are of: a text, turns, or themselves
    prompt: str | list[Message]  # as a reward gets it
    columns: dict[str, Any]  # for a reward, with the `answer` if there is one
    place: str  # its file and line
    record: dict[str, Any]  # the row as its file has it
    held_back: str = ""  # its last answer, which is its `answer` unless it has that column

    @classmethod
    def of_ids(cls, ids: list[int], number: int = 0) -> Self:
        """Return a row that is no more than its tokens."""
        return cls(number, ids, ids, "", {}, "the prompt", {})

    @property
    def is_chat(self) -> bool:
        return isinstance(self.asked, Conversation)

    def attempt(self, text: str = "", ids: Sequence[int] = (), is_cut_off: bool = False) -> Attempt:
        """Return the row with a completion. An empty one shows whether a reward can take it."""
        return Attempt(self.prompt, text, ids, self.columns, self.place, is_cut_off)


def read_questions(source: TextSource, renamed: set[str]) -> Iterator[Question]:
    """Yield a source's rows in order, and add the names of its renaming that they have to a set."""
    reader = QuestionReader(source.text_field, source.renaming)
    for part in source.readers:
        for question in reader.questions(part.records(reader)):
            renamed.update(reader.renamed())
            yield question


class RowEncoder:
    """Makes rows of questions for one model, and refuses those that it cannot take."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model_config: PreTrainedConfig | None,
        writer: Writer | None = None,
        *,
        keep_special_tokens: bool = False,
        chat: bool | None = None,
        system: str | None = None,
    ) -> None:
        """Prepare to encode.

        Args:
            model_config: without it, a prompt may have any length.
            chat: whether a string is a user's turn, or else a text to continue. By default a
                `prompt` is a turn if the tokenizer has a chat template, and a `text` is not.
            system: the system prompt of each conversation that has none.
        """
        if system is not None and chat is False:
            raise UserError("a system prompt needs the chat template; leave --no-chat out")
        if (chat or system is not None) and not tokenizer.chat_template:
            flag = "--chat" if system is None else "--system"
            raise UserError(f"this model's tokenizer has no chat template; leave {flag} out")
        self._tokenizer = tokenizer
        self._model_config = model_config
        self._writer = writer or Writer()
        self._keeps_special = keep_special_tokens
        self._chat = True if system is not None else chat
        self._system = system
        self._tally = Tally()

    def rows(self, questions: Iterable[Question]) -> Iterator[PromptRow]:
        """Yield the questions' rows in order, numbered from 0."""
        for number, question in enumerate(questions):
            yield self.row(question, number)

    def row(self, question: Question, number: int = 0) -> PromptRow:
        asked = self._asked(question)
        try:
            ids = self._ids_of(asked)
            if self._model_config and not isinstance(self._writer, WindowWriter):
                check_prompt(self._model_config, Prompt(number, ids))
        except UserError as error:
            raise UserError(f"{question.place}: {error}") from error

        columns = self.columns_of(question)
        held_back = self._held_back(question)
        given = question.string or question.prompt
        prompt = given.messages if isinstance(given, Conversation) else self._spelt(given)
        return PromptRow(
            number, ids, asked, prompt, columns, question.place, dict(question.record), held_back
        )

    def columns_of(self, question: Question) -> dict[str, Any]:
        """Return a row's columns for a reward, with any held-back turn as its `answer`."""
        columns = dict(question.columns)
        if not is_filled(columns.get(ANSWER)) and (held_back := self._held_back(question)):
            columns[ANSWER] = held_back
        return columns

    def warn_of_remarks(self, label: str) -> None:
        """Say what the chat template has changed or left out of the rows so far."""
        for warning in self._tally.warnings(label):
            logger.warning("%s", warning)

    def _held_back(self, question: Question) -> str:
        text = self._spelt(question.answer or "")
        is_chat = isinstance(self._asked(question), Conversation)
        return self._chats.bare_answer(text) if is_chat else text

    def _asked(self, question: Question) -> str | Conversation | list[int]:
        """Decide whether a prompt goes through the chat template, and add the system prompt."""
        prompt = question.prompt
        if question.string is not None and (self._chat is False or not self._has_template):
            return question.string
        if isinstance(prompt, str) and self._chat:
            prompt = Conversation([{"role": "user", "content": prompt}])
        if isinstance(prompt, Conversation) and self._system and not is_system(prompt.messages[0]):
            system = {"role": "system", "content": self._system}
            return replace(prompt, messages=[system, *prompt.messages])
        return prompt

    def _ids_of(self, asked: str | Conversation | list[int]) -> list[int]:
        if isinstance(asked, str):
            return self._writer.ids_of(self._tokenizer, asked, self._keeps_special)
        if isinstance(self._writer, WindowWriter) and not self._has_template:
            raise UserError("this model only continues texts; give each prompt as a string")
        if isinstance(asked, Conversation):
            return self._chats.prompt_ids(asked)
        if self._system:
            raise UserError("a system prompt cannot be added to input_ids; give the text instead")
        if max(asked) >= self._vocabulary_size:
            raise UserError(
                f"input_ids holds {max(asked)}, but the tokenizer's ids end at "
                f"{self._vocabulary_size - 1}; give the text instead"
            )
        return asked

    def _spelt(self, text: str | list[int]) -> str:
        return text if isinstance(text, str) else self._writer.text_of(self._tokenizer, text)

    @property
    def _has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @cached_property
    def _vocabulary_size(self) -> int:
        return vocabulary_size(self._tokenizer)

    @cached_property
    def _chats(self) -> ChatEncoder:
        tokenizer = self._tokenizer
        if not self._has_template:
            logger.warning("the tokenizer has no chat template, so training's plain one is used")
            tokenizer = with_plain_template(tokenizer)
        return ChatEncoder(tokenizer, self._keeps_special, self._tally.remarks)

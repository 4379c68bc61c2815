"""`moe_train.chat`: a conversation with a model."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from transformers import PreTrainedTokenizerBase

from moe_train.arguments import type_checked
from moe_train.config.fields import OffloadChoice, Precision
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.turns import Message
from moe_train.errors import UserError
from moe_train.inference.author import Author
from moe_train.inference.loaded_source import AnyModel, open_model
from moe_train.inference.options import ENCODING_KEYS, Drawing, check_unicode, data_overrides
from moe_train.inference.runner import Runner
from moe_train.inference.steering import Ablations, Biases, Steering
from moe_train.models.generation import Sampling
from moe_train.models.rope import longest_sequence
from moe_train.sampling.rows import PromptRow
from moe_train.sampling.sampler import end_ids
from moe_train.sampling.texts import complete

logger = logging.getLogger(__name__)

_UNFINISHED_CHARACTER = "\ufffd"  # what a tokenizer makes of the first bytes of one


class Chat:
    """A conversation. `messages` has all its turns, and may be edited between two answers."""

    def __init__(
        self, author: Author, runner: Runner, sampling: Sampling, system: str | None
    ) -> None:
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.was_cut_off = False  # whether the last answer ran out of tokens
        self._author = author
        self._runner = runner
        self._sampling = sampling._replace(stop_ids=end_ids(runner.model, author.tokenizer, True))
        self._encoder = ChatEncoder(author.tokenizer, author.data.keep_special_tokens)
        self._longest = longest_sequence(author.source.config)
        self._answers = 0
        self._is_stopping = False

    @type_checked
    def ask(self, text: str, on_text: Callable[[str], object] | None = None) -> str:
        """Return the answer to a user's turn, and add both to `messages`.

        `on_text` gets the answer in pieces of whole characters, as they are written.
        """
        check_unicode(text, "the message")
        self._is_stopping = False
        question = {"role": "user", "content": text}
        ids = self._prompt_ids([*self.messages, question])
        sampling = self._fitted(len(ids))
        row = PromptRow.of_ids(ids, self._answers)._replace(asked=Conversation([question]))
        stream = _Stream(self._author, sampling.stop_ids, on_text or (lambda _: None))
        with self._runner.computing():
            [completed] = complete(
                self._runner.model,
                self._author.tokenizer,
                [row],
                sampling,
                writer=self._author.writer,
                stop=lambda _: self._is_stopping,
                on_token=stream.add if on_text else None,
            )
        [answer] = completed.texts
        stream.show(answer)
        [self.was_cut_off] = completed.cut_off
        self.messages += [question, {"role": "assistant", "content": answer}]
        self._answers += 1
        return answer

    def stop(self) -> None:
        """End the answer that is being written. A signal handler or another thread may call it."""
        self._is_stopping = True

    def _prompt_ids(self, messages: list[Message]) -> list[int]:
        """Encode the system prompt, and as many of the last exchanges as leave room to answer."""
        longest = self._longest
        if longest is None:
            return self._encoded(messages)
        room = min(self._sampling.max_new_tokens, longest // 2)
        starts = [number for number, turn in enumerate(messages) if turn["role"] == "user"]

        def without(exchanges: int) -> list[int]:
            return self._encoded(messages[: starts[0]] + messages[starts[exchanges] :])

        def fits(exchanges: int) -> bool:
            return len(without(exchanges)) + room <= longest

        dropped = bisect_left(range(len(starts) - 1), True, key=fits)
        ids = without(dropped)
        if len(ids) >= longest:
            raise UserError(
                f"the message makes a prompt of {len(ids):,} tokens, and the model takes "
                f"{longest:,} with its answer; shorten it"
            )
        if dropped:
            logger.info(
                "the context is full, so the model does not see the first %d exchange(s)", dropped
            )
        return ids

    def _encoded(self, messages: list[Message]) -> list[int]:
        return self._encoder.encode(Conversation(messages), prompting=True).ids

    def _fitted(self, prompt_tokens: int) -> Sampling:
        """Return the settings for an answer that ends with the model's positions, at the latest."""
        sampling = self._sampling
        if self._longest is None:
            return sampling
        most = min(sampling.max_new_tokens, self._longest - prompt_tokens)
        return sampling._replace(
            max_new_tokens=most, min_new_tokens=min(sampling.min_new_tokens, most)
        )


class _Stream:
    """Turns an answer's tokens into pieces of text."""

    def __init__(
        self, author: Author, stop_ids: Collection[int], on_text: Callable[[str], object]
    ) -> None:
        self._author = author
        self._stop_ids = stop_ids
        self._on_text = on_text
        self._ids: list[int] = []
        self._shown = 0

    def add(self, _row: int, _number: int, token: int) -> None:
        if token not in self._stop_ids:
            self._ids.append(token)
            text = self._author.writer.text_of(self._author.tokenizer, self._ids)
            self.show(text.rstrip(_UNFINISHED_CHARACTER))

    def show(self, text: str) -> None:
        """Pass on what is new in the text so far."""
        if piece := text[self._shown :]:
            self._shown = len(text)
            self._on_text(piece)


@contextmanager
@type_checked
def chat(
    run: AnyModel,
    *overrides: str,
    system: str | None = None,
    max_new_tokens: int = 1024,
    min_new_tokens: int = 0,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    budget: float | None = None,
    experts_per_token: int | None = None,
    ablate: Ablations | None = None,
    steer: Biases | None = None,
    revision: str | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Iterator[Chat]:
    """Hold a model for a `with` block, and yield a conversation with it, as `moe-train chat` does.

    The arguments are those of `generate`.
    """
    drawing = Drawing(max_new_tokens, min_new_tokens, temperature, top_p, seed).checked()
    data = data_overrides(overrides, ENCODING_KEYS)
    check_unicode(system or "", "the system prompt")
    steering = Steering(experts_per_token, ablate, steer)
    source = open_model(run, revision, tokenizer)
    author = Author(source, drawing, data, steering, budget, dtype, offload)
    if not author.tokenizer.chat_template:
        raise UserError(
            f"{source.name} has no chat template; fine-tune it on chats, name a template with "
            "data.chat_template, or have it continue a text with moe-train generate"
        )
    with author.loaded() as (runner, sampling):
        yield Chat(author, runner, sampling, system)

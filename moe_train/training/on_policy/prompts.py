"""The corpus of a run that samples: one prompt in each row, with its columns for a reward.

The rows stay in memory as their files give them. The token cache has only what the split and the
sequence length need to know of each, so that a start need not tokenise them all again.
"""

import hashlib
import logging
import math
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig
from moe_train.data.cache import cached_part
from moe_train.data.chat.template import USES_PLAIN_TEMPLATE, with_plain_template, with_template
from moe_train.data.corpus import Corpus, check_renaming
from moe_train.data.listing import with_validation_splits
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.questions import Question
from moe_train.data.source_keys import check_shared_keys
from moe_train.data.sources import TextSource, find_source
from moe_train.data.store import Piece, Store, StoreInfo
from moe_train.data.tokenizer import boundary_ids, tokenizer_fingerprint
from moe_train.errors import UserError
from moe_train.progress import row_progress
from moe_train.records import IGNORE
from moe_train.sampling.rows import Attempt, PromptRow, RowEncoder, read_questions

logger = logging.getLogger(__name__)

# `key` is a hash of the prompt's tokens, and `row` its place in its source.
_FACTS = np.dtype(
    [("key", "<u8"), ("row", "<i8"), ("tokens", "<i8"), ("bytes", "<i8"), ("chat", "?")]
)
_FILE = "prompts.npy"

Facts = NDArray[np.void]


class PromptStore(Store):
    """Some of a source's prompts, in the order of their keys.

    Its hash leaves out the other columns, so a run can resume once a wrong `answer` is mended.
    """

    def __init__(self, source: "_Source", facts: Facts, end_id: int) -> None:
        tokens = int(facts["tokens"].sum())
        size = int(facts["bytes"].sum())
        sha256 = hashlib.sha256(facts["key"].tobytes()).hexdigest()
        super().__init__(Path(), StoreInfo("", "int64", len(facts), tokens, size, end_id, sha256))
        self._source = source
        self._facts = facts
        self.has_chats = bool(facts["chat"].any())

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        return np.append(0, self._facts["tokens"].cumsum())

    def prompt(self, number: int, encoder: RowEncoder | None = None) -> PromptRow:
        """Return a prompt as the run encodes it, unless another encoder is given."""
        question = self._source.questions[self._facts["row"][number]]
        return (encoder or self._source.encoder).row(question, number)

    def empty_attempts(self) -> list[Attempt]:
        """Return what shows whether a reward can take its rows, without tokenising any."""
        _, questions, encoder, _ = self._source
        own = (questions[row] for row in np.sort(self._facts["row"]))
        return [Attempt("", "", [], encoder.columns_of(each), each.place) for each in own]

    def longest(self) -> PromptRow:
        return self.prompt(int(self._facts["tokens"].argmax()))

    def row_count(self, seq_len: int) -> int:
        return self.info.documents

    def row(self, number: int, seq_len: int) -> list[Piece]:
        """Return a prompt as a text, for the tools that read a run's data."""
        if number >= self.info.documents:
            return []
        ids = np.array(self.prompt(number).ids[:seq_len])
        return [Piece(ids, np.append(ids[1:], IGNORE))]

    def opening(self, seq_len: int) -> list[int]:
        return self.prompt(0).ids


class _Source(NamedTuple):
    label: str
    questions: list[Question]
    encoder: RowEncoder
    facts: Facts


def prompt_corpus(data: DataConfig, tokenizer: PreTrainedTokenizerBase) -> Corpus:
    """Read the sources as prompts. No run trains on a prompt that it validates on."""
    data = with_validation_splits(data)
    tokenizer = with_template(tokenizer, data)
    found = [
        {name: find_source(source, data) for name, source in part.items()}
        for part in (data.train, data.val or {})
    ]
    everything = [source for part in found for source in part.values()]
    check_shared_keys(data, chain.from_iterable(source.keys_read() for source in everything))
    renamed: set[str] = set()
    asked = [{name: _questions_of(part[name], renamed) for name in part} for part in found]
    check_renaming(everything, renamed)
    all_questions = (each for part in asked for questions in part.values() for each in questions)
    if not tokenizer.chat_template and any(map(_has_turns, all_questions)):
        logger.warning("%s", USES_PLAIN_TEMPLATE)
        tokenizer = with_plain_template(tokenizer)
    train, val = (
        {name: _encoded(part[name], questions[name], tokenizer, data) for name in part}
        for part, questions in zip(found, asked, strict=True)
    )
    if val:
        held = {name: _distinct(source.facts) for name, source in val.items()}
    else:
        held = {name: _held_out(source.facts, data) for name, source in train.items()}
    held_keys = np.concatenate([facts["key"] for facts in held.values()])

    store = partial(PromptStore, end_id=boundary_ids(tokenizer)[1])
    train_stores: dict[str, Store] = {}
    for name, source in train.items():
        is_held = np.isin(source.facts["key"], held_keys)
        if is_held.all():
            raise UserError(
                f"{source.label} has no prompt left to train on beside those for validation; add "
                "prompts, or give a data.val that differs from it"
            )
        if val and is_held.any():
            logger.warning(
                "left out %d training prompt(s) that are also in data.val", is_held.sum()
            )
        train_stores[name] = store(source, source.facts[~is_held])
    val_stores: dict[str, Store] = {name: store((val or train)[name], held[name]) for name in held}
    forms = {
        f"{part} {name}": f"{len(source.questions):,} prompts"
        for part, sources in {"train": train, "val": val}.items()
        for name, source in sources.items()
    }
    return Corpus(tokenizer, train_stores, val_stores, forms)


def prompt_stores(stores: Mapping[str, Store]) -> list[PromptStore]:
    return [store for store in stores.values() if isinstance(store, PromptStore)]


def first_prompts(
    stores: Iterable[PromptStore], limit: int, encoder: RowEncoder | None = None
) -> list[PromptRow]:
    """Return at most that many prompts, numbered from 0, taken from the stores in turn."""
    places = sorted(
        (number, order, store)
        for order, store in enumerate(stores)
        for number in range(min(limit, store.info.documents))
    )
    prompts = (store.prompt(number, encoder) for number, _, store in places[:limit])
    return [prompt._replace(number=number) for number, prompt in enumerate(prompts)]


def _questions_of(source: TextSource, renamed: set[str]) -> list[Question]:
    questions = list(read_questions(source, renamed))
    if not questions:
        raise UserError(f"{source.label} has no rows; give it some prompts")
    return questions


def _has_turns(question: Question) -> bool:
    return isinstance(question.prompt, Conversation) and question.string is None


def _encoded(
    source: TextSource,
    questions: list[Question],
    tokenizer: PreTrainedTokenizerBase,
    data: DataConfig,
) -> _Source:
    encoder = RowEncoder(tokenizer, None, keep_special_tokens=data.keep_special_tokens)

    def write_facts(folder: Path) -> None:
        facts = np.zeros(len(questions), _FACTS)
        with row_progress(f"tokenising {source.label}", len(questions)) as advance:
            for row in encoder.rows(questions):
                facts[row.number] = _facts_of(row)
                advance(1)
        encoder.warn_of_remarks(source.label)
        np.save(folder / _FILE, np.sort(facts, order=["key", "row"]))

    in_order = [part.fingerprint() for part in source.readers]
    reading = source.fingerprint(), tokenizer_fingerprint(tokenizer), data.keep_special_tokens
    folder, _ = cached_part(["prompts", in_order, *reading], write_facts)
    return _Source(source.label, questions, encoder, np.load(folder / _FILE))


def _facts_of(row: PromptRow) -> tuple[int, int, int, int, bool]:
    key = hashlib.blake2b(np.array(row.ids, "<i8").tobytes(), digest_size=8).digest()
    texts = [row.prompt] if isinstance(row.prompt, str) else [x["content"] for x in row.prompt]
    size = sum(len(text.encode()) for text in texts)
    return int.from_bytes(key), row.number, len(row.ids), size, row.is_chat


def _distinct(facts: Facts) -> Facts:
    return facts[np.unique(facts["key"], return_index=True)[1]]


def _held_out(facts: Facts, data: DataConfig) -> Facts:
    """Return the prompts with the lowest keys, and at least one."""
    distinct = _distinct(facts)
    within_bytes = int(np.searchsorted(distinct["bytes"].cumsum(), data.val_max_bytes, "right"))
    return distinct[: max(1, min(within_bytes, math.ceil(data.val_fraction * len(distinct))))]

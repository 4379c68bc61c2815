"""Finds the conversations that a run holds out, as questions with all of their columns.

The stores have only tokens, so the sources are read again, and each row is known by the key that
the split gave it.
"""

import hashlib
import json
import logging
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_train.config.data import DataConfig
from moe_train.data.cache import READING
from moe_train.data.chat.store import ChatStore
from moe_train.data.corpus import Corpus
from moe_train.data.listing import with_validation_splits
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.questions import QuestionReader
from moe_train.data.readers.rows import RowReader
from moe_train.data.readers.token_rows import Tokens
from moe_train.data.source_text import SourceText
from moe_train.data.sources import TextSource, find_source
from moe_train.data.spool import key_of
from moe_train.errors import UserError

logger = logging.getLogger(__name__)


class HeldRow(NamedTuple):
    document: Conversation | Tokens  # as training reads it
    record: object  # as its file has it
    place: str
    reader: QuestionReader  # of its source


def validation_rows(data: DataConfig, corpus: Corpus) -> list[HeldRow]:
    """Return the distinct validation rows in the order of their keys, so any start is a sample.

    Of rows that were split from the training data, none has a prompt that the run trains on.
    """
    configs = with_validation_splits(data).val or data.train
    with_chats = [name for name, store in corpus.val.items() if isinstance(store, ChatStore)]
    if not with_chats:
        raise UserError(
            "a reward needs prompts to answer, and the run's validation data is plain text; give "
            "conversations, or prompts and completions"
        )
    sources = [find_source(configs[name], data) for name in with_chats]
    if data.val:
        rows = {key_of(row.document): row for source in sources for row in _rows_of(source)}
    elif corpus.reading == READING:
        rows = _split_rows(sources, data)
    else:
        raise UserError(
            "an earlier moe-train split this run's data, so its validation rows cannot be found "
            "for a reward; use `moe-train eval RUN --reward NAME --data FILE`"
        )
    return [rows[key] for key in sorted(rows)]


def _split_rows(sources: list[TextSource], data: DataConfig) -> dict[bytes, HeldRow]:
    held_keys = {key for source in sources for key in _held_keys(source, data)}
    held = {}
    trained_prompts = array("Q")
    for source in sources:
        for row in _rows_of(source):
            key = key_of(row.document)
            if key in held_keys:
                held[key] = row
            else:
                trained_prompts.extend(_prompt_hashes(row.document))

    # Such rows are common among preference pairs, and among a model's own samples.
    asked = np.array([(_prompt_hashes(row.document) or [0])[-1] for row in held.values()], "u8")
    is_trained = np.isin(asked, trained_prompts)
    if is_trained.all():
        raise UserError(
            "the run trains on the prompt of every row that it holds out, so a reward would "
            "measure only what it remembers; give other prompts as data.val"
        )
    if is_trained.any():
        message = "%d held-out row(s) get no reward, since the run trains on their prompts too"
        logger.info(message, is_trained.sum())
    return {
        key: held[key] for key, is_left_out in zip(held, is_trained, strict=True) if not is_left_out
    }


def _held_keys(source: TextSource, data: DataConfig) -> list[bytes]:
    with tempfile.TemporaryDirectory() as scratch:  # which is used only if the cache was cleared
        hold = data.val_fraction, data.val_max_bytes
        spans = SourceText(source, Path(scratch, "text"), False, hold).held()
    return [span["key"].ljust(spans["key"].itemsize, b"\0") for span in spans]


def _rows_of(source: TextSource) -> Iterator[HeldRow]:
    """Yield the rows that training takes for conversations or token ids."""
    as_training = RowReader(source.text_field, source.renaming, source.pairs)
    as_questions = QuestionReader(source.text_field, source.renaming)
    for part in source.readers:
        has_columns = "text_field" in part.keys(as_training)
        for record, place in part.records(as_questions) if has_columns else ():
            documents = list(as_training.read(iter([(record, place)])))
            if len(documents) == 1 and not isinstance(documents[0], str):
                yield HeldRow(documents[0], record, place, as_questions)


def _prompt_hashes(document: Conversation | Tokens) -> list[int]:
    """Return a hash of all that comes before each of a conversation's answers."""
    if not isinstance(document, Conversation):
        return []
    so_far = hashlib.blake2b(json.dumps(document.tools, default=str).encode(), digest_size=8)
    hashes = []
    for turn in document.messages:
        if turn["role"] == "assistant":
            hashes.append(int.from_bytes(so_far.digest()))
        so_far.update(json.dumps([turn["role"], turn["content"].strip()]).encode())
    return hashes

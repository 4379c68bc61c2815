"""Reads sources, holds out validation text, and writes the token stores into a folder."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig
from moe_train.data.bits.store import write_bit_store
from moe_train.data.cache import write_index
from moe_train.data.chat.store import write_chat_store
from moe_train.data.chat.template import PLAIN_TEMPLATE
from moe_train.data.progress import byte_progress
from moe_train.data.readers.conversations import Conversation
from moe_train.data.readers.formats import Document, RawFile
from moe_train.data.sources import Reader
from moe_train.data.split import hold_out, without
from moe_train.data.spool import Spans, Spool
from moe_train.data.store import write_store
from moe_train.data.tokenizer import is_bits, train_bpe
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

BPE_SAMPLE_BYTES = 200_000_000


class Source(NamedTuple):
    label: str
    readers: list[Reader]


def build_stores(
    data: DataConfig,
    train_sources: list[Source],
    val_sources: list[Source],
    tokenizer: PreTrainedTokenizerBase | None,
    template: str | None,
    folder: Path,
) -> None:
    notes: list[str] = []
    with tempfile.TemporaryFile(dir=folder) as scratch:
        spool = Spool(scratch, binary=(bits := is_bits(tokenizer)))
        with byte_progress("reading the text", None) as advance:
            read = [_read(spool, source, advance, notes) for source in train_sources + val_sources]
        train = [spans for spans, _ in read[: len(train_sources)]]
        val = [spans for spans, _ in read[len(train_sources) :]]
        chatty = [has_chats for _, has_chats in read] * (1 if val else 2)
        if bits and any(chatty):
            raise UserError(
                "data.tokenizer=bits takes no conversations; leave data.format out to read the "
                "files' bytes"
            )
        train, val = _separate(spool, train, val, data, notes)
        for source, spans in zip(train_sources, train, strict=True):
            if not len(spans):
                raise UserError(
                    f"{source.label} has no text left to train on beside the validation text; "
                    "add text, or give a data.val that differs from it"
                )
        if tokenizer is None:
            logger.info("training a BPE vocabulary of %d", data.vocab_size)
            tokenizer = train_bpe(_bpe_sample(spool, np.concatenate(train)), data.vocab_size)
        tokenizer.chat_template = template or tokenizer.chat_template
        if any(chatty) and not tokenizer.chat_template:
            tokenizer.chat_template = PLAIN_TEMPLATE
            notes.append(
                "the tokenizer has no chat template, so a plain one is used, and saved with it; "
                "data.chat_template chooses another"
            )
        tokenizer.save_pretrained(folder / "tokenizer")
        total = sum(int(spans["size"].sum()) for spans in train + val)
        stores = []
        write_plain = write_bit_store if bits else write_store
        with byte_progress("tokenising", total) as advance:
            for number, spans in enumerate(train + val):
                write = write_chat_store if chatty[number] else write_plain
                stores.append(write(folder, str(number), spool, spans, tokenizer, advance))
    write_index(folder, stores, notes)


def _read(
    spool: Spool, source: Source, advance: Callable[[int], None], notes: list[str]
) -> tuple[Spans, bool]:
    """The source's documents, and whether any is a conversation."""
    has_chats = False

    def counted(text: Iterable[str]) -> Iterator[str]:
        for piece in text:
            advance(len(piece))
            yield piece

    def noted(document: Document) -> Document:
        nonlocal has_chats
        if isinstance(document, RawFile):
            return document
        if not isinstance(document, Conversation):
            return counted(document)
        has_chats = True
        advance(sum(len(message["content"]) for message in document.messages))
        return document

    spans, empty = spool.add(noted(d) for reader in source.readers for d in reader.documents())
    if not len(spans):
        raise UserError(f"{source.label} holds no text")
    if empty and not source.label.startswith("builtin"):
        notes.append(f"{source.label}: left out {empty:,} empty document(s)")
    return spans, has_chats


def _separate(
    spool: Spool, train: list[Spans], val: list[Spans], data: DataConfig, notes: list[str]
) -> tuple[list[Spans], list[Spans]]:
    """Make sure that there is validation text, and that no source trains on any of it."""
    if val:
        held = np.concatenate(val)
        kept = [without(spans, held) for spans in train]
        if removed := sum(map(len, train)) - sum(map(len, kept)):
            notes.append(f"left out {removed:,} training document(s) that are also in data.val")
        return kept, val
    return hold_out(spool, train, data.val_fraction, data.val_max_bytes)


def _bpe_sample(spool: Spool, spans: Spans) -> Iterator[str]:
    """The training text; of a large corpus, evenly spaced pieces."""
    stride = math.ceil(int(spans["size"].sum()) / BPE_SAMPLE_BYTES)
    bounds = zip(spans["start"], spans["size"], strict=True)
    pieces = (piece for start, size in bounds for piece in spool.pieces(int(start), int(size)))
    return islice(pieces, 0, None, stride)

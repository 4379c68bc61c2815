"""Reads sources, holds out validation text, and writes the token stores into a folder."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import BUILTIN, DataConfig
from moe_train.data.bits.store import write_bit_store
from moe_train.data.cache import Index, write_index
from moe_train.data.chat.store import write_chat_store
from moe_train.data.chat.template import PLAIN_TEMPLATE, set_defaults
from moe_train.data.progress import byte_progress
from moe_train.data.readers.conversations import Conversation
from moe_train.data.readers.formats import Document, RawFile
from moe_train.data.readers.rows import RowReader
from moe_train.data.readers.tally import Tally
from moe_train.data.readers.token_rows import Tokens
from moe_train.data.sources import Source
from moe_train.data.split import hold_out, without
from moe_train.data.spool import SPAN, Spans, Spool
from moe_train.data.store import Writing, write_store
from moe_train.data.tokenizer import is_bits, train_bpe
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

BPE_SAMPLE_BYTES = 200_000_000


def build_stores(
    data: DataConfig,
    train_sources: list[Source],
    val_sources: list[Source],
    tokenizer: PreTrainedTokenizerBase | None,
    template: str | None,
    folder: Path,
) -> None:
    notes: list[str] = []
    sources = train_sources + val_sources
    with tempfile.TemporaryFile(dir=folder) as scratch:
        spool = Spool(scratch, binary=is_bits(tokenizer))
        with byte_progress("reading the text", None) as advance:
            read = [_read(spool, source, advance) for source in sources]
        train = [own.spans for own in read[: len(train_sources)]]
        val = [own.spans for own in read[len(train_sources) :]]
        _check_tokenizer(tokenizer, kinds := {kind for own in read for kind in own.kinds})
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
        if Conversation in kinds and not tokenizer.chat_template:
            tokenizer.chat_template = PLAIN_TEMPLATE
            notes.append(
                "the tokenizer has no chat template, so a plain one is used, and saved with it; "
                "data.chat_template chooses another"
            )
        if data.chat_template_kwargs and tokenizer.chat_template:
            set_defaults(tokenizer, data.chat_template_kwargs)
        tokenizer.save_pretrained(folder / "tokenizer")
        total = sum(int(spans["size"].sum()) for spans in train + val)
        stores = []
        write_plain = write_bit_store if is_bits(tokenizer) else write_store
        with byte_progress("tokenising", total) as advance:
            # Without data.val, the held-out parts come from the training sources again.
            for number, (spans, own) in enumerate(zip(train + val, cycle(read))):
                write = write_chat_store if own.kinds else write_plain
                writing = Writing(spool, tokenizer, data, own.tally.remarks, advance)
                stores.append(write(folder, str(number), spans, writing))
    for source, own in zip(sources, read, strict=True):
        notes += [] if source.label.startswith(BUILTIN) else own.tally.warnings(source.label)
    write_index(folder, Index(stores, notes, [own.tally.summary() for own in read]))


class _Read(NamedTuple):
    spans: Spans
    kinds: set[type]  # of the documents that are no plain text
    tally: Tally


def _read(spool: Spool, source: Source, advance: Callable[[int], None]) -> _Read:
    kinds: set[type] = set()
    rows = RowReader(source.text_field, source.renaming)

    def counted(text: Iterable[str]) -> Iterator[str]:
        for piece in text:
            advance(len(piece))
            yield piece

    def noted(document: Document) -> Document:
        if isinstance(document, RawFile):
            return document
        if not isinstance(document, Conversation | Tokens):
            return counted(document)
        kinds.add(type(document))
        advance(document.size())
        return document

    spans, empty = spool.add(noted(d) for reader in source.readers for d in reader.documents(rows))
    if not len(spans):
        raise UserError("; ".join([f"{source.label} holds no text", *rows.tally.warnings("in it")]))
    if empty:
        rows.tally.remarks["empty document(s) are left out"] = empty
    return _Read(spans, kinds, rows.tally)


def _check_tokenizer(tokenizer: PreTrainedTokenizerBase | None, kinds: set[type]) -> None:
    if is_bits(tokenizer) and kinds:
        raise UserError(
            "data.tokenizer=bits takes no conversations or token ids; leave data.format out to "
            "read the files' bytes"
        )
    if tokenizer is None and Tokens in kinds:
        raise UserError("rows of input_ids need data.tokenizer to name the one that made them")


def _separate(
    spool: Spool, train: list[Spans], val: list[Spans], data: DataConfig, notes: list[str]
) -> tuple[list[Spans], list[Spans]]:
    """Make sure that there is validation text, and that no source trains on any of it."""
    if data.val is not None or not train:
        held = np.concatenate([np.zeros(0, SPAN), *val])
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

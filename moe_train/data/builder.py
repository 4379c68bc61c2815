"""Holds out validation text, and gives a corpus's folder its tokenizer and its index of stores.

Each store is cached under the documents that are in it and the tokenizer. So a source is tokenised
again only if one of those changes, whatever becomes of the other sources.
"""

import hashlib
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import BUILTIN, DataConfig
from moe_train.data.cache import StoreIndex, cached_part, write_index
from moe_train.data.chat.store import write_chat_store
from moe_train.data.chat.template import PLAIN_TEMPLATE, USES_PLAIN_TEMPLATE, set_defaults
from moe_train.data.modality import modality_of
from moe_train.data.readers.tally import Tally
from moe_train.data.source_text import SourceText
from moe_train.data.sources import TextSource
from moe_train.data.spans import Blocks, bounds_of, joined
from moe_train.data.split import heads, tails
from moe_train.data.store import StoreInfo
from moe_train.data.tokenizer import read_bpe, tokenizer_fingerprint, train_bpe
from moe_train.data.writer import Writing
from moe_train.errors import UserError
from moe_train.files import naming_file, remove_folder
from moe_train.progress import byte_progress

logger = logging.getLogger(__name__)

BPE_SAMPLE_BYTES = 200_000_000


class _Selection(NamedTuple):
    """What goes into one store."""

    text: SourceText
    select: Callable[[Blocks], Blocks]
    key: str
    documents: int
    size: int

    @classmethod
    def of(cls, text: SourceText, select: Callable[[Blocks], Blocks], side: str) -> "_Selection":
        """`side` says which end of a document a shorter span is."""
        digest = hashlib.sha256(side.encode())
        documents = 0
        size = 0
        for spans in select(text.listed()):
            placeless = spans.copy()
            placeless["start"] = 0
            digest.update(placeless.tobytes())
            documents = documents + len(spans)
            size = size + int(spans["size"].sum())
        return cls(text, select, digest.hexdigest(), documents, size)

    @property
    def is_chat(self) -> bool:
        return self.text.findings.has_chats or self.text.findings.has_ids


def build_stores(
    data: DataConfig,
    train_sources: list[TextSource],
    val_sources: list[TextSource],
    tokenizer: PreTrainedTokenizerBase | None,
    template: str | None,
    folder: Path,
) -> None:
    notes: list[str] = []
    modality = modality_of(data, tokenizer)
    hold = (data.val_fraction, data.val_max_bytes) if data.val is None else None
    texts = [
        SourceText(source, folder / "scratch" / str(number), modality.reads_bytes, hold)
        for number, source in enumerate(train_sources + val_sources)
    ]
    _check_tokenizer(data, tokenizer, texts)
    train, val = _separate(texts[: len(train_sources)], texts[len(train_sources) :], data, notes)
    if tokenizer is None:
        tokenizer = _trained_bpe(train, data.vocab_size)
    for_text = tokenizer_fingerprint(tokenizer)  # before a template that text does not depend on
    _set_template(tokenizer, template, any(text.findings.has_chats for text in texts), data, notes)
    for_chats = ["chat", tokenizer_fingerprint(tokenizer), data.drop_unrenderable]
    tokenizer.save_pretrained(folder / "tokenizer")
    stores = []
    tallies = {text: Tally(remarks=Counter(text.findings.remarks)) for text in texts}
    for selection in train + val:
        key = [
            "store",
            selection.key,
            for_chats if selection.is_chat else for_text,
            data.keep_special_tokens,
        ]
        part, (fields, remarks) = cached_part(key, partial(_write, selection, tokenizer, data))
        info = StoreInfo(*fields)
        stores.append(info._replace(name=os.path.relpath(part / info.name, folder)))
        tallies[selection.text].remarks.update(remarks)
    for text, tally in tallies.items():
        notes += [] if text.source.label.startswith(BUILTIN) else tally.warnings(text.source.label)
    remove_folder(folder / "scratch")
    forms = [text.findings.summary for text in texts]
    renamed = sorted({name for text in texts for name in text.findings.renamed})
    write_index(folder, StoreIndex(stores, notes, forms, renamed=renamed))


def _check_tokenizer(
    data: DataConfig, tokenizer: PreTrainedTokenizerBase | None, texts: list[SourceText]
) -> None:
    has_ids = any(text.findings.has_ids for text in texts)
    has_chats = any(text.findings.has_chats for text in texts)
    if (has_ids or has_chats) and not modality_of(data, tokenizer).is_text:
        raise UserError(
            f"data.tokenizer={data.tokenizer} takes no conversations or token ids; leave "
            "data.format out to read the files' bytes"
        )
    if tokenizer is None and has_ids:
        raise UserError(
            "rows of input_ids need data.tokenizer to name the one that made them; if they have "
            "their text too, data.rename.input_ids=null reads that"
        )


def _separate(
    training: list[SourceText], validation: list[SourceText], data: DataConfig, notes: list[str]
) -> tuple[list[_Selection], list[_Selection]]:
    """Make sure that there is validation text, and that no source trains on any of it."""
    if data.val is None:
        held = joined(text.held() for text in training)
        val = [_Selection.of(text, partial(tails, text.held()), "tails") for text in training]
    else:
        held = joined(spans for text in validation for spans in text.listed())
        val = [_Selection.of(text, iter, "heads") for text in validation]
    train = [_Selection.of(text, partial(heads, held), "heads") for text in training]
    removed = sum(selection.text.findings.documents - selection.documents for selection in train)
    if validation and removed:
        notes.append(f"left out {removed:,} training document(s) that are also in data.val")
    for selection in train:
        if not selection.documents:
            raise UserError(
                f"{selection.text.source.label} has no text left to train on beside the "
                "validation text; add text, or give a data.val that differs from it"
            )
    return train, val


def _trained_bpe(train: list[_Selection], vocab_size: int) -> PreTrainedTokenizerBase:
    """Return a vocabulary trained on the training text, or on evenly spaced pieces of it."""

    def pieces() -> Iterator[str]:
        for selection in train:
            with selection.text.opened() as (spool, blocks):
                for start, size in bounds_of(selection.select(blocks())):
                    yield from spool.pieces(start, size)

    def build(folder: Path) -> None:
        logger.info("training a BPE vocabulary of %d", vocab_size)
        stride = math.ceil(sum(selection.size for selection in train) / BPE_SAMPLE_BYTES)
        trained = train_bpe(islice(pieces(), 0, None, stride), vocab_size)
        with naming_file(path := folder / "bpe.json"):
            trained.backend_tokenizer.save(str(path))

    key = ["bpe", [selection.key for selection in train], vocab_size]
    return read_bpe(cached_part(key, build).folder / "bpe.json")


def _set_template(
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
    has_chats: bool,
    data: DataConfig,
    notes: list[str],
) -> None:
    tokenizer.chat_template = template or tokenizer.chat_template
    if has_chats and not tokenizer.chat_template:
        tokenizer.chat_template = PLAIN_TEMPLATE
        notes.append(USES_PLAIN_TEMPLATE)
    if data.chat_template_kwargs and tokenizer.chat_template:
        set_defaults(tokenizer, data.chat_template_kwargs)


def _write(
    selection: _Selection, tokenizer: PreTrainedTokenizerBase, data: DataConfig, folder: Path
) -> tuple[StoreInfo, Counter[str]]:
    write = write_chat_store if selection.is_chat else modality_of(data, tokenizer).write_store
    with (
        selection.text.opened() as (spool, blocks),
        byte_progress(f"tokenising {selection.text.source.label}", selection.size) as advance,
    ):
        writing = Writing(spool, tokenizer, data, Counter(), advance)
        return write(folder, bounds_of(selection.select(blocks())), writing), writing.remarks

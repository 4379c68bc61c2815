"""Turns the `data` section into token stores, once for each content."""

import hashlib
import json
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.cache import cached_folder
from moe_train.data.progress import byte_progress
from moe_train.data.readers.formats import Document
from moe_train.data.sources import Reader, find_readers
from moe_train.data.split import hold_out, without
from moe_train.data.spool import Spans, Spool
from moe_train.data.store import StoreInfo, TokenStore, write_store
from moe_train.data.tokenizer import (
    named_tokenizer,
    read_tokenizer,
    tokenizer_fingerprint,
    train_bpe,
)
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

# Part of every cache key. Raise it when the same input would give other stores.
STORE_VERSION = 1
BPE_SAMPLE_BYTES = 200_000_000


class Corpus(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    train: dict[str, TokenStore]
    val: dict[str, TokenStore]

    def fingerprint(self) -> str:
        """Of the tokens, whatever files they came from."""
        return _digest([[s.info.sha256 for s in part.values()] for part in (self.train, self.val)])


class _Source(NamedTuple):
    label: str
    readers: list[Reader]


def prepare_corpus(data: DataConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """With the given tokenizer, or else the one that `data.tokenizer` asks for."""
    train, val = _find(data.train, data), _find(data.val, data)
    if tokenizer is None:
        tokenizer = named_tokenizer(data.tokenizer)
    return _prepare(data, train, val, tokenizer)


def prepare_validation(
    data: DataConfig, tokenizer: PreTrainedTokenizerBase
) -> dict[str, TokenStore]:
    """Only `data.val`, for a model that has its tokenizer already."""
    return _prepare(data, {}, _find(data.val, data), tokenizer).val


def _find(sources: dict[str, SourceConfig] | None, data: DataConfig) -> dict[str, _Source]:
    return {
        name: _Source(", ".join(source.path), find_readers(source, data))
        for name, source in (sources or {}).items()
    }


def _prepare(
    data: DataConfig,
    train: dict[str, _Source],
    val: dict[str, _Source],
    tokenizer: PreTrainedTokenizerBase | None,
) -> Corpus:
    contents = [
        [sorted(reader.fingerprint() for reader in source.readers) for source in part.values()]
        for part in (train, val)
    ]
    vocabulary = data.vocab_size if tokenizer is None else tokenizer_fingerprint(tokenizer)
    key = _digest([STORE_VERSION, contents, vocabulary, data.val_fraction, data.val_max_bytes])
    build = partial(_build, data, list(train.values()), list(val.values()), tokenizer)
    folder = cached_folder(key, build, _is_whole)

    index = json.loads((folder / "index.json").read_bytes())
    for note in index["notes"]:
        logger.warning("%s", note)
    stores = [TokenStore(folder, StoreInfo(**info)) for info in index["stores"]]
    return Corpus(
        read_tokenizer(folder / "tokenizer"),
        dict(zip(train, stores[: len(train)], strict=True)),
        dict(zip(val or train, stores[len(train) :], strict=True)),
    )


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "index.json").read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, json.JSONDecodeError):
        return False


def _build(
    data: DataConfig,
    train_sources: list[_Source],
    val_sources: list[_Source],
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
) -> None:
    notes: list[str] = []
    with tempfile.TemporaryFile(dir=folder) as scratch:
        spool = Spool(scratch)
        with byte_progress("reading the text", None) as advance:
            train = [_read(spool, source, advance, notes) for source in train_sources]
            val = [_read(spool, source, advance, notes) for source in val_sources]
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
        tokenizer.save_pretrained(folder / "tokenizer")
        total = sum(int(spans["size"].sum()) for spans in train + val)
        with byte_progress("tokenising", total) as advance:
            stores = [
                write_store(folder, str(number), spool, spans, tokenizer, advance)._asdict()
                for number, spans in enumerate(train + val)
            ]
    files = [path for path in folder.rglob("*") if path.is_file()]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    index = {"version": STORE_VERSION, "stores": stores, "notes": notes, "sizes": sizes}
    (folder / "index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")


def _read(spool: Spool, source: _Source, advance: Callable[[int], None], notes: list[str]) -> Spans:
    def counted(document: Document) -> Document:
        for piece in document:
            advance(len(piece))
            yield piece

    spans, empty = spool.add(counted(d) for reader in source.readers for d in reader.documents())
    if not len(spans):
        raise UserError(f"{source.label} holds no text")
    if empty and not source.label.startswith("builtin"):
        notes.append(f"{source.label}: left out {empty:,} empty document(s)")
    return spans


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


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]

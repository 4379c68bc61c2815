"""Turns the `data` section into token stores, once for each content."""

import logging
from functools import partial
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.bits.store import BitStore
from moe_train.data.builder import Source, build_stores
from moe_train.data.cache import cached_folder, digest, read_index
from moe_train.data.chat.store import ChatStore
from moe_train.data.chat.template import read_template
from moe_train.data.events.builder import prepare_events
from moe_train.data.events.schema import schema_in
from moe_train.data.sources import find_readers
from moe_train.data.store import Store, TokenStore
from moe_train.data.tokenizer import is_bits, named_tokenizer, read_tokenizer, tokenizer_fingerprint
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

# Part of every cache key. Raise it when the same input would give other stores.
STORE_VERSION = 1


class Corpus(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    train: dict[str, Store]
    val: dict[str, Store]

    @property
    def has_chats(self) -> bool:
        return any(isinstance(store, ChatStore) for store in self.train.values())

    def fingerprint(self) -> str:
        """Of the tokens, whatever files they came from."""
        return digest([[s.info.sha256 for s in part.values()] for part in (self.train, self.val)])


def prepare_corpus(data: DataConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """With the given tokenizer, or else the one that `data.tokenizer` asks for."""
    if data.format == "events":
        return Corpus(*prepare_events(data, tokenizer))
    if tokenizer is not None and schema_in(tokenizer):
        raise UserError(
            "the run that this starts from is of events; give its data.format and data.events"
        )
    if tokenizer is None:
        tokenizer = named_tokenizer(data.tokenizer)
    return _prepare(data, data.train, tokenizer)


def prepare_validation(data: DataConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, Store]:
    """Only `data.val`, for a model that has its tokenizer already."""
    if data.format == "events":
        return prepare_events(data, tokenizer, training=False)[2]
    return _prepare(data, {}, tokenizer).val


def _find(
    sources: dict[str, SourceConfig] | None, data: DataConfig, bits: bool
) -> dict[str, Source]:
    return {
        name: Source(", ".join(source.path), find_readers(source, data, bits))
        for name, source in (sources or {}).items()
    }


def _prepare(
    data: DataConfig, training: dict[str, SourceConfig], tokenizer: PreTrainedTokenizerBase | None
) -> Corpus:
    bits = is_bits(tokenizer)
    train, val = _find(training, data, bits), _find(data.val, data, bits)
    contents = [
        [sorted(reader.fingerprint() for reader in source.readers) for source in part.values()]
        for part in (train, val)
    ]
    vocabulary = data.vocab_size if tokenizer is None else tokenizer_fingerprint(tokenizer)
    template = read_template(data.chat_template) if data.chat_template else None
    split = data.val_fraction, data.val_max_bytes
    key = digest([STORE_VERSION, contents, vocabulary, *split, *([template] if template else [])])
    build = partial(
        build_stores, data, list(train.values()), list(val.values()), tokenizer, template
    )
    folder = cached_folder(key, build)
    plain = BitStore if bits else TokenStore
    stores = [
        (plain if info.labels is None else ChatStore)(folder, info) for info in read_index(folder)
    ]
    labels = [source.label for source in [*train.values(), *val.values()]]
    if not val:
        labels += [f"the validation part of {source.label}" for source in train.values()]
    for label, store in zip(labels, stores, strict=True):
        if isinstance(store, ChatStore):
            _check_labels(store, label, data.seq_len)
    return Corpus(
        read_tokenizer(folder / "tokenizer", trusted=_is_custom(tokenizer)),
        dict(zip(train, stores[: len(train)], strict=True)),
        dict(zip(val or train, stores[len(train) :], strict=True)),
    )


def _is_custom(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Its code is running already, so its copy in the cache may run too."""
    return type(tokenizer).__module__.startswith("transformers_modules.")


def _check_labels(store: ChatStore, label: str, seq_len: int) -> None:
    packing, length = store.packing(seq_len), f"data.seq_len={seq_len}"
    counts = {
        "conversation(s) have no assistant turn, and are dropped": packing.unlabelled,
        f"conversation(s) have no assistant token in {length}, and are dropped": packing.too_late,
        f"conversation(s) are longer than {length}, and lose their end": packing.truncated,
    }
    notes = [
        f"{count:,} of {store.info.documents:,} {what}" for what, count in counts.items() if count
    ]
    if not packing.labels:
        raise UserError(f"{label} has no token to learn from: {'; '.join(notes)}")
    for note in notes:
        logger.warning("%s: %s", label, note)

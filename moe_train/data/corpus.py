"""Turns the `data` section into token stores, once for each content."""

from collections.abc import Container, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.bits.store import BitStore
from moe_train.data.builder import build_stores
from moe_train.data.cache import READING, cached_folder, digest, read_index
from moe_train.data.chat.store import ChatStore, PairStore
from moe_train.data.chat.template import read_template
from moe_train.data.events.builder import prepare_events
from moe_train.data.events.schema import schema_in
from moe_train.data.sources import find_source
from moe_train.data.store import Store, StoreInfo, TokenStore
from moe_train.data.tokenised.source import is_tokenised, open_source
from moe_train.data.tokenizer import is_bits, named_tokenizer, read_tokenizer, tokenizer_fingerprint
from moe_train.errors import UserError

_IN_STORES = {
    *("val_fraction", "val_max_bytes"),
    *("keep_special_tokens", "chat_template_kwargs", "drop_unrenderable"),
}


class Corpus(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    train: dict[str, Store]
    val: dict[str, Store]
    forms: Mapping[str, str] = {}  # what the rows were taken for, by part and source
    reading: int = READING

    @property
    def has_chats(self) -> bool:
        return any(isinstance(store, ChatStore) for store in self.train.values())

    def fingerprint(self) -> str:
        """Of the tokens, whatever files they came from."""
        parts = self.train, self.val
        return fingerprint_of(*([store.info for store in part.values()] for part in parts))


def fingerprint_of(train: list[StoreInfo], val: list[StoreInfo]) -> str:
    return digest([[info.sha256 for info in part] for part in (train, val)])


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


def _prepare(
    data: DataConfig, training: dict[str, SourceConfig], tokenizer: PreTrainedTokenizerBase | None
) -> Corpus:
    """Token files stay where they are, and all else goes through the cache."""
    train, val = (
        {
            name: open_source(source, data, tokenizer)
            for name, source in part.items()
            if is_tokenised(source, data, tokenizer)
        }
        for part in (training, data.val or {})
    )
    text_val = data.val and _other_than(val, data.val)
    text_data = data.model_copy(update={"val": text_val})
    corpus = _prepare_text(text_data, _other_than(train, training), tokenizer)
    train_stores, val_stores, forms = corpus.train, corpus.val, dict(corpus.forms)
    for name, source in train.items():
        forms[f"train {name}"] = source.form()
        if data.val:
            train_stores[name] = source.without(val.values())
        else:
            train_stores[name], val_stores[name] = source.split(data)
    for name, source in val.items():
        forms[f"val {name}"], val_stores[name] = source.form(), source.without([])
    return corpus._replace(
        train={name: train_stores[name] for name in training},
        val={name: val_stores[name] for name in data.val or training},
        forms=forms,
    )


def _other_than(names: Container[str], sources: dict[str, SourceConfig]) -> dict[str, SourceConfig]:
    return {name: source for name, source in sources.items() if name not in names}


def _prepare_text(
    data: DataConfig, training: dict[str, SourceConfig], tokenizer: PreTrainedTokenizerBase | None
) -> Corpus:
    """Where `data.val` is empty rather than None, there is no validation text."""
    train, val = (
        [find_source(source, data, is_bits(tokenizer)) for source in part.values()]
        for part in (training, data.val or {})
    )
    contents = [[source.fingerprint() for source in part] for part in (train, val)]
    vocabulary = data.vocab_size if tokenizer is None else tokenizer_fingerprint(tokenizer)
    template = read_template(data.chat_template) if data.chat_template else None
    key = [contents, vocabulary, template, data.model_dump(include=_IN_STORES)]
    key += ["nothing held out"] if data.val == {} else []
    build = partial(build_stores, data, train, val, tokenizer, template)
    folder = cached_folder(key, build, resumable=True)
    return open_corpus(folder, data, training, is_custom(tokenizer))


def open_corpus(
    folder: Path, data: DataConfig, training: dict[str, SourceConfig], trusted: bool
) -> Corpus:
    index, tokenizer = read_index(folder), read_tokenizer(folder / "tokenizer", trusted)
    plain = BitStore if is_bits(tokenizer) else TokenStore
    chats = PairStore if data.pairs else ChatStore
    stores = [(plain if info.labels is None else chats)(folder, info) for info in index.stores]
    for number, store in enumerate(stores):  # in the index, a name is the path of shared files
        store.info = store.info._replace(name=str(number))
    val = data.val or {}
    names = [*(f"train {name}" for name in training), *(f"val {name}" for name in val)]
    return Corpus(
        tokenizer,
        dict(zip(training, stores[: len(training)], strict=True)),
        dict(zip(training if data.val is None else val, stores[len(training) :], strict=True)),
        dict(zip(names, index.forms, strict=False)),
        index.reading,
    )


def is_custom(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Its code is running already, so its copy in the cache may run too."""
    return type(tokenizer).__module__.startswith("transformers_modules.")

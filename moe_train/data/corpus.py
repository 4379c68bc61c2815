"""Turns the `data` section into token stores, once for each content."""

import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.builder import build_stores
from moe_train.data.cache import READING, cached_folder, digest, read_index
from moe_train.data.chat.store import ChatStore, PairStore
from moe_train.data.chat.template import read_template
from moe_train.data.listing import with_validation_splits
from moe_train.data.modality import modality_of
from moe_train.data.overlap import Held, HeldOut, StoredDocuments
from moe_train.data.source_keys import check_shared_keys
from moe_train.data.sources import TextSource, find_source
from moe_train.data.store import Store, StoreInfo, TokenStore
from moe_train.data.tokenised.source import TokenSource, as_held, is_tokenised, open_token_source
from moe_train.data.tokenizer import (
    boundary_ids,
    named_tokenizer,
    read_tokenizer,
    tokenizer_fingerprint,
    white_space_ids,
)
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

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
    renamed: Sequence[str] = ()  # the names of `data.rename` that the rows have

    @property
    def has_chats(self) -> bool:
        return any(store.has_chats for store in self.train.values())

    def fingerprint(self) -> str:
        """Return a hash of the tokens, whatever files they came from."""
        parts = self.train, self.val
        return fingerprint_of(*([store.info for store in part.values()] for part in parts))


def fingerprint_of(train: list[StoreInfo], val: list[StoreInfo]) -> str:
    return digest([[info.sha256 for info in part] for part in (train, val)])


@runtime_checkable
class CorpusBuilder(Protocol):
    """A `Modality` whose data is no documents, and which so does all of this module's work."""

    def prepare_corpus(
        self, data: DataConfig, tokenizer: PreTrainedTokenizerBase | None
    ) -> Corpus: ...

    def prepare_validation(
        self, data: DataConfig, tokenizer: PreTrainedTokenizerBase
    ) -> dict[str, Store]: ...

    def open_corpus(self, folder: Path, data: DataConfig) -> Corpus:
        """Open a folder of the cache that it has built."""


def prepare_corpus(data: DataConfig, tokenizer: PreTrainedTokenizerBase | None = None) -> Corpus:
    """Return the stores, for the given tokenizer or else the one that `data.tokenizer` names."""
    if isinstance(modality := modality_of(data, tokenizer), CorpusBuilder):
        return modality.prepare_corpus(data, tokenizer)
    if tokenizer is None:
        tokenizer = named_tokenizer(data.tokenizer)
    return _prepare(data, data.train, tokenizer)


def prepare_validation(data: DataConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, Store]:
    """Return the stores of `data.val` alone, for a model that has its tokenizer already."""
    if isinstance(modality := modality_of(data, tokenizer), CorpusBuilder):
        return modality.prepare_validation(data, tokenizer)
    return _prepare(data, {}, tokenizer).val


def _prepare(
    data: DataConfig, training: dict[str, SourceConfig], tokenizer: PreTrainedTokenizerBase | None
) -> Corpus:
    """Build the corpus. Token files stay where they are, and all else goes through the cache."""
    data = with_validation_splits(data)
    train, val = (
        {
            name: open_token_source(source, data, tokenizer)
            for name, source in part.items()
            if is_tokenised(source, data, tokenizer)
        }
        for part in (training, data.val or {})
    )
    text_data, text_training = without_sources(data, training, train, val)
    found = find_text(text_data, text_training, tokenizer)
    if training:  # to validate alone, a model brings the settings of other data
        in_files = (source.keys_read(data) for source in [*train.values(), *val.values()])
        check_shared_keys(data, chain(in_files, *(s.keys_read() for s in chain(*found))))
    text = prepare_text(text_data, text_training, tokenizer, found)
    if training:
        check_renaming([*found.train, *found.val], text.renamed)
    return _with_token_files(text, train, val, data)


def check_renaming(sources: Iterable[TextSource], found: Container[str]) -> None:
    """Refuse a renaming that matches nothing, or the rows of a misspelt mark would be learnt."""
    for source in sources:
        if (name := unmatched_name(source.renaming, found)) is not None:
            raise UserError(
                f"rename.{name} has no effect, since no row of {source.label} has a column, "
                "field or role of that name; mend it, or leave it out"
            )


def unmatched_name(renaming: Mapping[str, str | None], found: Container[str]) -> str | None:
    """Return a name that is to be renamed, and that no row has had."""
    names = (name for name, ours in renaming.items() if ours is not None)
    return next((name for name in names if name.strip().lower() not in found), None)


def _with_token_files(
    text: Corpus, train: dict[str, TokenSource], val: dict[str, TokenSource], data: DataConfig
) -> Corpus:
    """Return the whole corpus, in which no source trains on what any of them holds out."""
    if data.val:
        tails = {name: source.whole() for name, source in val.items()}
    else:
        tails = {name: source.tails(data) for name, source in train.items()}
    val_stores = {name: (val or train)[name].store(tails[name]) for name in tails}
    in_files = [as_held(tail) for stretches in tails.values() for tail in stretches]

    train_stores = {name: _without_held(name, text, in_files) for name in text.train}
    cached = text.val.values() if train else []
    in_cache = [Held(documents) for store in cached for documents in _spellings(store, text)]
    held_out = HeldOut(in_files + in_cache)
    for name, source in train.items():
        train_stores[name] = source.without(held_out)
        if data.val:
            total = sum(shard.documents for shard in source.shards)
            _report_left_out(name, total - train_stores[name].info.documents)

    forms = dict(text.forms)
    for part, sources in {"train": train, "val": val}.items():
        forms |= {f"{part} {name}": source.form() for name, source in sources.items()}
    return in_order(text._replace(forms=forms), train_stores, val_stores, data)


def in_order(
    text: Corpus, train: Mapping[str, Store], val: Mapping[str, Store], data: DataConfig
) -> Corpus:
    """Return the corpus with those stores too, all in the config's order of sources."""
    train = {**text.train, **train}
    val = {**text.val, **val}
    return text._replace(
        train={name: train[name] for name in data.train if name in train},
        val={name: val[name] for name in data.val or data.train},
    )


def without_sources(
    data: DataConfig, training: dict[str, SourceConfig], train: Container[str], val: Container[str]
) -> tuple[DataConfig, dict[str, SourceConfig]]:
    """Return the settings and the training sources, but for those of the given names."""
    text_val = data.val and _other_than(val, data.val)
    return data.model_copy(update={"val": text_val}), _other_than(train, training)


def _spellings(store: Store, corpus: Corpus) -> list[StoredDocuments]:
    """Return its documents with and without trailing white space, which a template may add."""
    assert isinstance(store, TokenStore)
    boundaries = boundary_ids(corpus.tokenizer)
    return [
        StoredDocuments(store, boundaries),
        StoredDocuments(store, boundaries, white_space_ids(corpus.tokenizer)),
    ]


def _without_held(name: str, text: Corpus, in_files: list[Held]) -> Store:
    """Return a source's store without what is held out as tokens or as another form of chat."""
    store = text.train[name]
    compared = [
        Held(documents)
        for other in text.val.values()
        if isinstance(store, ChatStore) or isinstance(other, ChatStore)
        for documents in _spellings(other, text)
    ]
    if not (held := in_files + compared):
        return store
    held_out = HeldOut(held)
    spellings = _spellings(store, text)
    numbers = sorted({number for documents in spellings for number in held_out.tails_in(documents)})
    if not numbers:
        return store
    if (rest := spellings[0].without(numbers)) is None:
        raise UserError(
            f"the source {name} has no text left to train on beside the validation text; add text, "
            "or give a data.val that differs from it"
        )
    _report_left_out(name, len(numbers))
    return rest


def _report_left_out(name: str, documents: int) -> None:
    if documents:
        message = "left out %d document(s) of the source %s that are also in the validation data"
        logger.warning(message, documents, name)


def _other_than(names: Container[str], sources: dict[str, SourceConfig]) -> dict[str, SourceConfig]:
    return {name: source for name, source in sources.items() if name not in names}


class TextSources(NamedTuple):
    train: list[TextSource]
    val: list[TextSource]


def find_text(
    data: DataConfig, training: dict[str, SourceConfig], tokenizer: PreTrainedTokenizerBase | None
) -> TextSources:
    as_bytes = modality_of(data, tokenizer).reads_bytes
    train, val = (
        [find_source(source, data, as_bytes) for source in part.values()]
        for part in (training, data.val or {})
    )
    return TextSources(train, val)


def prepare_text(
    data: DataConfig,
    training: dict[str, SourceConfig],
    tokenizer: PreTrainedTokenizerBase | None,
    sources: TextSources,
) -> Corpus:
    """Return the corpus of the cached sources. An empty `data.val` means no validation text."""
    train, val = sources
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
    index = read_index(folder)
    tokenizer = read_tokenizer(folder / "tokenizer", trusted)
    plain = modality_of(data, tokenizer).store_class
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
        index.renamed,
    )


def is_custom(tokenizer: PreTrainedTokenizerBase | None) -> bool:
    """Return whether the tokenizer's own code is running, so that its cached copy may run too."""
    return type(tokenizer).__module__.startswith("transformers_modules.")

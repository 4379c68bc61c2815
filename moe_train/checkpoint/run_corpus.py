"""Gives a run the tokens that it had, when a later release reads its files differently.

This is the migration's part for data. A reading is a version of the rules that turn files into
tokens, and a checkpoint records its run's.
"""

import glob
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.cache import READING, read_index, stores_root
from moe_train.data.corpus import (
    Corpus,
    CorpusBuilder,
    find_text,
    fingerprint_of,
    in_order,
    is_custom,
    open_corpus,
    prepare_corpus,
    prepare_text,
    without_sources,
)
from moe_train.data.locations import is_local, matches
from moe_train.data.modality import Modality, modality_of
from moe_train.data.store import Store, StoreInfo
from moe_train.data.tokenised.formats import open_token_file
from moe_train.data.tokenised.source import TokenSource, index_files, is_tokenised, list_token_files
from moe_train.data.tokenised.store import Stretch
from moe_train.errors import UserError

logger = logging.getLogger(__name__)


class _TokenStores(NamedTuple):
    """The stores of the sources that are token files, which the cache does not hold."""

    train: dict[str, Store]
    val: dict[str, Store]


def corpus_of_run(
    data: DataConfig, tokenizer: PreTrainedTokenizerBase | None, state: Mapping[str, Any] | None
) -> Corpus:
    """Return a run's corpus, given the state of its checkpoint. A new run has no state."""
    if state is None or state["reading"] >= READING:
        return prepare_corpus(data, tokenizer)
    current = None
    change = "its data now gives other tokens, by a corrected reading or a change to the files"
    try:
        current = prepare_corpus(data, tokenizer)
    except UserError as error:
        change = f"its data is now refused ({error})"
    if current and current.fingerprint() == state["corpus"]:
        return current
    situation = f"the run began under an earlier moe-train, and {change}"
    for corpus in _earlier_corpora(data, tokenizer, state["corpus"], state["reading"]):
        if corpus.fingerprint() == state["corpus"]:
            logger.warning("%s. It keeps the tokens that it had", situation)
            return corpus._replace(reading=state["reading"])
    if current and [store.info.sha256 for store in current.train.values()] == state["sources"]:
        logger.warning("%s. Only its validation data differs, so it goes on with that", situation)
        return current
    raise UserError(
        f"{situation}. The tokens that it had are not in {stores_root()}. To go on with those, "
        "point MOE_TRAIN_CACHE at the cache that it used, or make them again by running "
        "`moe-train data RUN` with the earlier version. To go on with the new reading, start a "
        "run in another run.dir with run.init_from=RUN"
    )


def _earlier_corpora(
    data: DataConfig, tokenizer: PreTrainedTokenizerBase | None, fingerprint: str, reading: int
) -> Iterator[Corpus]:
    """Yield what the run may have had: from the cache, and then from every file of its folders.

    An attempt that is refused is passed over, since the caller reports the first refusal.
    """
    modality = modality_of(data, tokenizer)
    tokens = _TokenStores({}, {})
    with suppress(UserError):
        data = _as_released(data)
        tokens = _token_stores(data, tokenizer)
    text_data, training = without_sources(data, data.train, *tokens)
    with_tokens = partial(in_order, train=tokens.train, val=tokens.val, data=data)
    for index in sorted(stores_root().glob("*/index.json")):
        folder = index.parent
        if not _holds(folder, modality, data, tokens, fingerprint, reading):
            continue
        try:
            if isinstance(modality, CorpusBuilder):
                yield modality.open_corpus(folder, data)
            else:
                yield with_tokens(open_corpus(folder, text_data, training, is_custom(tokenizer)))
        except UserError as error:
            logger.warning("passing over the tokens in %s: %s", folder, error)
    with suppress(UserError):
        if isinstance(modality, CorpusBuilder):
            yield modality.prepare_corpus(data, tokenizer)
        else:
            sources = find_text(text_data, training, tokenizer)
            yield with_tokens(prepare_text(text_data, training, tokenizer, sources))


def _as_released(data: DataConfig) -> DataConfig:
    """Spell out that, up to the third reading, a folder was all of its files and had no splits."""

    def rewritten(source: SourceConfig) -> SourceConfig:
        if not all(map(is_local, source.path)):
            return source
        paths = [path for location in source.path for path in _with_every_file(location)]
        defaults = {"split": "train", "subset": None, "revision": None}
        return source.model_copy(update={"path": paths, **defaults})

    train = {name: rewritten(source) for name, source in data.train.items()}
    val = data.val and {name: rewritten(source) for name, source in data.val.items()}
    return data.model_copy(update={"train": train, "val": val})


def _with_every_file(location: str) -> list[str]:
    paths = matches(location)
    if not any(path.is_dir() for path in paths):
        return [location]
    return [f"{glob.escape(str(path))}/**" if path.is_dir() else str(path) for path in paths]


def _token_stores(data: DataConfig, tokenizer: PreTrainedTokenizerBase | None) -> _TokenStores:
    """Split token files as up to the third reading: by whole files, or at a source's tails."""

    def opened(sources: Mapping[str, SourceConfig]) -> Iterator[tuple[str, TokenSource]]:
        for name, source in sources.items():
            if tokenizer is not None and is_tokenised(source, data, tokenizer):
                dtype = source.token_dtype or data.token_dtype
                files = [open_token_file(p, dtype) for p in list_token_files(source, data).files]
                yield name, index_files(", ".join(source.path), files, tokenizer)

    stores = _TokenStores({}, {})
    held = []
    for name, source in opened(data.val or {}):
        held += source.whole()
        stores.val[name] = source.store(source.whole())
    for name, source in opened(data.train):
        if not data.val:
            held = source.tails(data)
            stores.val[name] = source.store(held)
        cuts = {tail.shard.checksum: tail.first for tail in held}
        heads = (Stretch(s, 0, cuts.get(s.checksum, s.tokens)) for s in source.shards)
        stores.train[name] = source.store([head for head in heads if head.stop])
    return stores


def _holds(
    folder: Path,
    modality: Modality,
    data: DataConfig,
    tokens: _TokenStores,
    fingerprint: str,
    reading: int,
) -> bool:
    """Return whether a folder's stores are intact and, with the token files', the run's."""
    parts = [(data.train, tokens.train), (data.val or data.train, tokens.val)]
    try:
        index = read_index(folder)
        cached_count = sum(len(names) - len(in_files) for names, in_files in parts)
        if (index.reading, len(index.stores)) != (reading, cached_count):
            return False
        cached = iter(index.stores)
        infos: list[list[StoreInfo]] = [
            [in_files[name].info if name in in_files else next(cached) for name in names]
            for names, in_files in parts
        ]
        if fingerprint_of(*infos) != fingerprint:
            return False
        if all(modality.is_intact(folder, info) for info in index.stores):
            return True
        fault = "they differ from their hashes"
    except (OSError, ValueError, KeyError, TypeError) as error:
        fault = str(error)
    logger.warning("passing over the damaged tokens in %s: %s", folder, fault)
    return False

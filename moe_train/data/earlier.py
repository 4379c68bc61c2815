"""Gives a run the tokens that it had, when a later version reads its files differently."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from moe_train.config.data import DataConfig
from moe_train.data.cache import READING, is_whole, read_index, stores_root
from moe_train.data.corpus import Corpus, fingerprint_of, is_custom, open_corpus, prepare_corpus
from moe_train.data.events.builder import open_events
from moe_train.data.store_hash import with_hash
from moe_train.errors import UserError

logger = logging.getLogger(__name__)


def corpus_of_run(
    data: DataConfig, tokenizer: PreTrainedTokenizerBase | None, state: Mapping[str, Any] | None
) -> Corpus:
    """`state` is that of the run's checkpoint, whose `data` section this is. A new run has none."""
    if state is None or (reading := state.get("reading", 1)) >= READING:
        return prepare_corpus(data, tokenizer)
    try:
        if (corpus := prepare_corpus(data, tokenizer)).fingerprint() == state["corpus"]:
            return corpus
        change = "its data now gives other tokens, by a corrected reading or a change to the files"
    except UserError as error:
        change = f"its data is now refused ({error})"
    situation = f"the run began under an earlier moe-train, and {change}"
    for index in sorted(stores_root().glob("*/index.json")):
        if _holds(folder := index.parent, state["corpus"], reading, len(data.train)):
            logger.warning("%s. It keeps the tokens that it had, from %s", situation, folder)
            if data.format == "events":
                return Corpus(*open_events(folder, data), reading=reading)
            return open_corpus(folder, data, data.train, is_custom(tokenizer))
    raise UserError(
        f"{situation}. The tokens that it had are not in {stores_root()}. To go on with those, "
        "point MOE_TRAIN_CACHE at the cache that it used, or make them again by running "
        "`moe-train data RUN` with the earlier version. To go on with the new reading, start a "
        "run in another run.dir with run.init_from=RUN"
    )


def _holds(folder: Path, fingerprint: str, reading: int, sources: int) -> bool:
    try:
        index = read_index(folder)
        stores = index.stores
        found = index.reading, fingerprint_of(stores[:sources], stores[sources:])
        if found != (reading, fingerprint):
            return False
        # The first reading kept no checksums, only each store's hash.
        return is_whole(folder) or all(with_hash(folder, info) == info for info in stores)
    except (OSError, ValueError, KeyError) as error:
        logger.warning("passing over the damaged tokens in %s: %s", folder, error)
        return False

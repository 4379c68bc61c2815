"""The sequence length that conversations need, and what a shorter one would cost them."""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from moe_train.config.data import DataConfig
from moe_train.data.chat.store import ChatStore, PairStore
from moe_train.data.corpus import Corpus
from moe_train.data.store import Store
from moe_train.errors import UserError

logger = logging.getLogger(__name__)

# By each source's label, its stores: the training part and any part that was held out of it.
Sources = Mapping[str, Collection[Store]]

_ONE_IN = 100  # conversations may be cut without being asked for
_NEVER_AN_OUTLIER = 4096  # tokens


def sources_of(corpus: Corpus, data: DataConfig) -> Sources:
    sources: dict[str, list[Store]] = {}
    for stores, settings in (corpus.train, data.train), (corpus.val, data.val or data.train):
        for name, store in stores.items():
            sources.setdefault(", ".join(settings[name].path), []).append(store)
    return sources


def needed_length(sources: Sources) -> int:
    """Return the shortest length that holds every conversation, or 0 if there are none.

    It leaves out rare ones that are far longer than the rest, since every step would pay for them.
    """
    needed = 0
    for stores in _conversations(sources).values():
        lengths = _sorted_lengths(stores)
        if len(lengths):
            bound = max(_NEVER_AN_OUTLIER, 2 * _least_length(lengths))
            needed = max(needed, int(lengths[lengths <= bound][-1]))
    return needed


def refuse_truncation(sources: Sources, seq_len: int, limit: int | None, remedy: str) -> None:
    """Refuse a length that cuts more than 1 in 100 of a source's conversations.

    `limit` is the model's longest sequence, and `remedy` says how to accept the cuts.
    """
    for label, stores in _conversations(sources).items():
        lengths = _sorted_lengths(stores)
        if not len(lengths) or (least := _least_length(lengths)) <= seq_len:
            continue
        unit = "pairs" if isinstance(stores[0], PairStore) else "conversations"
        if limit and least > limit:
            advice = f"The model takes at most {limit:,}, so shorten them"
        else:
            advice = f"Raise data.seq_len to {min(lengths[-1], limit or lengths[-1])}"
        raise UserError(
            f"{label}: {(lengths > seq_len).sum():,} of {len(lengths):,} {unit} are longer than "
            f"the sequence length, {seq_len}, and would lose the end of their answers. {advice}, "
            f"or {remedy} to cut them"
        )


def report_losses(sources: Sources, seq_len: int) -> None:
    """Say what is cut or dropped at this length, and refuse a store with nothing left to learn."""
    for label, stores in _conversations(sources).items():
        for number, store in enumerate(stores):
            _report(store, f"the validation part of {label}" if number else label, seq_len)


def _report(store: ChatStore, label: str, seq_len: int) -> None:
    packing = store.packing(seq_len)
    length = f"data.seq_len={seq_len}"
    if isinstance(store, PairStore):
        length = f"their part of {length}, which a pair shares"
    counts = {
        "conversation(s) have no assistant turn to learn, and are dropped": packing.unlabelled,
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


def _conversations(sources: Sources) -> dict[str, list[ChatStore]]:
    chats = {
        label: [store for store in stores if isinstance(store, ChatStore)]
        for label, stores in sources.items()
    }
    return {label: stores for label, stores in chats.items() if stores}


def _sorted_lengths(stores: list[ChatStore]) -> np.ndarray:
    return np.sort(np.concatenate([store.uncut_lengths() for store in stores]))


def _least_length(lengths: np.ndarray) -> int:
    """Return the shortest length that cuts no more than are allowed. `lengths` are in order."""
    return int(lengths[-1 - len(lengths) // _ONE_IN])

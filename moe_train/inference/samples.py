"""Samples of a user's text, for the commands that study a model without training it."""

import logging
import os
from collections.abc import Sequence

from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import listed
from moe_train.data.modality import modality_of
from moe_train.data.packing import Row, pack
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.inference.opened_model import OpenedModel, names_for
from moe_train.loading.saved_model import SavedRun
from moe_train.records import Batch

logger = logging.getLogger(__name__)

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_AT_ONCE = 2**13  # tokens


def stores_of(
    opened: OpenedModel,
    data: Data,
    seq_len: int | None,
    text_field: str | None,
    encoding: str | None,
) -> dict[str, Store]:
    """By name. From now on the model's config has that sequence length."""
    if not (paths := [*map(os.fspath, listed(data))]):
        raise UserError("give some text with --data")
    if not modality_of(opened.config.data, opened.tokenizer).is_text:
        raise UserError(
            f"{opened.saved.name} is no model of text; `moe-train analyze` takes its run"
        )
    opened.score_as_any_model()
    if seq_len is not None:
        opened.set_seq_len(seq_len)
    given = opened.reading(paths, text_field, encoding, None, None)
    given.pairs = False  # the text is only read, whatever the run's objective took
    stores = opened.stores_for(given, seq_len).values()
    return dict(zip(names_for(paths), stores, strict=True))


def was_trained_on_chats(checkpoint: Checkpoint) -> bool:
    """A checkpoint that does not record it is judged by whether its tokenizer has a template."""
    if (recorded := checkpoint.manifest.state.get("has_chats")) is not None:
        return bool(recorded)
    return bool(checkpoint.tokenizer().chat_template)


def asks_as_chat(opened: OpenedModel, chat: bool | None) -> bool:
    """Decide whether tasks go through the chat template, unless the user has, and say which."""
    if chat is not None:
        return chat
    has_template = bool(opened.tokenizer.chat_template)
    if isinstance(opened.saved, SavedRun):
        chat = was_trained_on_chats(opened.saved.checkpoint)
    else:
        chat = has_template
    if chat:
        logger.info("asking through the chat template; --no-chat asks in plain text")
    elif has_template:
        logger.info("asking in plain text, as the run trained; --chat uses the chat template")
    return chat


def in_batches(rows: Sequence[Row], seq_len: int) -> list[Batch]:
    size = max(1, _AT_ONCE // seq_len)
    return [pack(rows[start : start + size], seq_len) for start in range(0, len(rows), size)]

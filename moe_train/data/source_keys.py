"""Refuses the keys of the `data` section that no source reads."""

from collections.abc import Collection, Iterable

from moe_train.config.data import DataConfig, SourceConfig
from moe_train.data.chat.store import ChatStore
from moe_train.data.store import Store
from moe_train.errors import UserError

# The keys that only some sources can have, and which those are.
_KEYS_OF = {
    "format": "files of text or tokens",
    "token_dtype": "token files that do not state their own type",
    "text_field": "rows of text",
    "rename": "rows of text or conversations",
    "encoding": "text, JSON and CSV files",
    "quotes": "CSV files",
    "revision": "a hub dataset",
}


def check_keys(source: SourceConfig, effective: Iterable[Collection[str]]) -> None:
    """Refuse a key that none of the source's parts reads. `effective` has the keys of each."""
    given = {key for key in _KEYS_OF if getattr(source, key) not in (None, {}, "auto")}
    if key := _first_idle(given, effective):
        raise UserError(
            f"`{key}` has no effect on {', '.join(source.path)}, since it is for {_KEYS_OF[key]}; "
            "remove it from that source"
        )


def check_shared_keys(data: DataConfig, effective: Iterable[Collection[str]]) -> None:
    """Refuse a default for all sources, such as `data.text_field`, that none of them reads."""
    shared = _KEYS_OF.keys() & DataConfig.model_fields.keys() - {"format"}
    changed = data.model_dump(include=shared, exclude_unset=True, exclude_defaults=True)
    if key := _first_idle(set(changed), effective):
        raise UserError(
            f"data.{key} has no effect, since it is for {_KEYS_OF[key]}, and no source has any; "
            "leave it out or, if a file is taken for something else, set data.format"
        )


def check_chat_keys(data: DataConfig, stores: Iterable[Store]) -> None:
    """Refuse a key for conversations if none of the stores has any."""
    if data.drop_unrenderable and not any(isinstance(store, ChatStore) for store in stores):
        raise UserError(
            "data.drop_unrenderable has no effect, since no source has conversations; leave it out"
        )


def _first_idle(keys: set[str], effective: Iterable[Collection[str]]) -> str | None:
    """It looks at no more parts than it must, since each look opens a file."""
    parts = iter(effective)
    while keys and (read := next(parts, None)) is not None:
        keys = keys.difference(read)
    return min(keys, default=None)

"""Gives a source a reader for each of its parts: files, a builtin corpus or a hub dataset."""

import hashlib
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol, cast, get_args

from moe_train.config.data import BUILTIN, DataConfig, Format, SourceConfig
from moe_train.data.given_rows import is_stored_rows
from moe_train.data.listing import list_files
from moe_train.data.locations import hub_name, is_builtin, is_hub
from moe_train.data.pinned_files import PinnedFile
from moe_train.data.readers.builtin import CORPORA
from moe_train.data.readers.formats import (
    Document,
    ReadOptions,
    as_document,
    format_of,
    read_file,
    read_records,
)
from moe_train.data.readers.hub import HubDataset
from moe_train.data.readers.rows import Records, RowReader
from moe_train.data.source_keys import check_keys
from moe_train.errors import UserError

_KEYS_BY_FORMAT = {
    "raw": (),
    "text": ("encoding",),
    **dict.fromkeys(("parquet", "arrow"), ("text_field", "rename")),
    **dict.fromkeys(("json", "jsonl"), ("text_field", "rename", "encoding")),
    "csv": ("text_field", "rename", "encoding", "quotes"),
}
_OF_STORED_ROWS = ReadOptions("auto", "utf-8", "auto")  # whatever the user's files need


class Reader(Protocol):
    def fingerprint(self) -> str:
        """Return what changes whenever the documents might."""

    def documents(self, rows: RowReader) -> Iterator[Document]: ...

    def records(self, rows: RowReader) -> Records:
        """Yield its rows as their format gives them."""

    def keys(self, rows: RowReader) -> Collection[str]:
        """Return the keys of a source that have an effect on it."""


class TextSource(NamedTuple):
    label: str
    readers: list[Reader]
    text_field: str
    renaming: dict[str, str | None]
    pairs: bool

    def fingerprint(self) -> object:
        files = sorted(reader.fingerprint() for reader in self.readers)
        return files, self.text_field, sorted(self.renaming.items()), *["pairs"] * self.pairs

    def keys_read(self) -> Iterator[Collection[str]]:
        rows = RowReader(self.text_field, self.renaming)
        return (reader.keys(rows) for reader in self.readers)


class _File:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.options = options

    @cached_property
    def _pinned(self) -> PinnedFile:
        return PinnedFile.of(self.path)

    def fingerprint(self) -> str:
        suffixes = "".join(self.path.suffixes[-2:]).lower()
        return repr((self._pinned.sha256, suffixes, *self.options))

    def documents(self, rows: RowReader) -> Iterator[Document]:
        yield from read_file(self.path, self.options, rows)
        self._pinned.check()

    def records(self, rows: RowReader) -> Records:
        return read_records(self.path, self.options, rows)

    def keys(self, rows: RowReader) -> Collection[str]:
        return {"format", *_KEYS_BY_FORMAT[format_of(self.path, self.options, rows)]}


class _Builtin(NamedTuple):
    name: str

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(sorted(CORPORA[self.name]())).encode()).hexdigest()

    def documents(self, rows: RowReader) -> Iterator[Document]:
        return map(as_document, rows.read(self.records(rows)))

    def records(self, rows: RowReader) -> Records:
        return ((text, self.name) for text in CORPORA[self.name]())

    def keys(self, rows: RowReader) -> Collection[str]:
        return ()


def find_source(source: SourceConfig, data: DataConfig, as_bytes: bool = False) -> TextSource:
    """Find a source's parts. With `as_bytes`, a file is taken as it is unless a format is named."""
    kind = cast(Format, source.format or data.format)  # the others have readers of their own
    options = ReadOptions(
        "raw" if as_bytes and kind == "auto" else kind,
        source.encoding or data.encoding,
        source.quotes or data.quotes,
    )
    label = ", ".join(source.path)
    field = source.text_field or data.text_field
    renaming = data.rename | source.rename
    listing = list_files(source, data)
    listing.report(label)
    if listing.files and kind not in get_args(Format):
        raise UserError(
            f"{label}: the format {kind} has no rows to read prompts from; give rows such as "
            '{"prompt": "Hello"} or {"input_ids": [1, 2]}, and leave the format out'
        )
    readers: list[Reader] = []
    for location in source.path:
        if is_builtin(location):
            readers += _builtin_corpora(location)
        elif is_hub(location):
            readers.append(HubDataset(hub_name(location), source))
    for path in listing.files:
        readers.append(_File(path, _OF_STORED_ROWS if is_stored_rows(path) else options))
    found = TextSource(label, readers, field, renaming, data.pairs)
    check_keys(source, found.keys_read())
    return found


def _builtin_corpora(location: str) -> list[_Builtin]:
    if location != BUILTIN and location not in CORPORA:
        raise UserError(f"{location} is no builtin text; choose from {', '.join(CORPORA)}")
    return [_Builtin(name) for name in CORPORA if location in (name, BUILTIN)]

"""Finds what a source's `path` names: files, a builtin corpus or a hub dataset."""

import glob
import hashlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from moe_train.config.data import BUILTIN, DataConfig, SourceConfig
from moe_train.config.events import BUILTIN_EVENTS
from moe_train.data.cache import content_hash
from moe_train.data.folders import TRAIN, Dataset, held_out_split, open_folder
from moe_train.data.outputs import is_output
from moe_train.data.readers.builtin import CORPORA
from moe_train.data.readers.formats import (
    DATA_SUFFIXES,
    Document,
    ReadOptions,
    as_document,
    format_of,
    read_file,
)
from moe_train.data.readers.hub import HubDataset, hub_splits
from moe_train.data.readers.rows import RowReader
from moe_train.errors import UserError
from moe_train.files import anchored, is_hub_id, user_path

logger = logging.getLogger(__name__)

_HUB_PREFIX = "hf:"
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
_KEYS_BY_FORMAT = {
    "raw": (),
    "text": ("encoding",),
    **dict.fromkeys(("parquet", "arrow"), ("text_field", "rename")),
    **dict.fromkeys(("json", "jsonl"), ("text_field", "rename", "encoding")),
    "csv": ("text_field", "rename", "encoding", "quotes"),
}
_CLUTTER = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*"
    r"|_success|_(common_)?metadata|_(started|committed)_\w+",  # Spark's markers
    re.IGNORECASE,
)


class Reader(Protocol):
    def fingerprint(self) -> str:
        """Changes whenever the documents might."""

    def documents(self, rows: RowReader) -> Iterator[Document]: ...

    def keys(self, rows: RowReader) -> Collection[str]:
        """The keys of a source that have an effect on it."""


class Source(NamedTuple):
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


class _File(NamedTuple):
    path: Path
    options: ReadOptions

    def fingerprint(self) -> str:
        return repr((file_hash(self.path), "".join(self.path.suffixes[-2:]).lower(), *self.options))

    def documents(self, rows: RowReader) -> Iterator[Document]:
        return read_file(self.path, self.options, rows)

    def keys(self, rows: RowReader) -> Collection[str]:
        return {"format", *_KEYS_BY_FORMAT[format_of(self.path, self.options, rows)]}


class _Builtin(NamedTuple):
    name: str

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(sorted(CORPORA[self.name]())).encode()).hexdigest()

    def documents(self, rows: RowReader) -> Iterator[Document]:
        return map(as_document, rows.read((text, self.name) for text in CORPORA[self.name]()))

    def keys(self, rows: RowReader) -> Collection[str]:
        return ()


class Listing(NamedTuple):
    """The files that a source's local paths name."""

    files: list[Path]
    unread: list[Path]  # those in its folders that may be data, but are in no split
    other_splits: list[str]

    def report(self, label: str) -> None:
        if self.other_splits:
            logger.info("%s: these splits are not read: %s", label, ", ".join(self.other_splits))
        if self.unread:
            logger.warning(
                "%s: left out %d file(s) that are no part of its data, such as %s; a glob such as "
                "FOLDER/** reads every file",
                *(label, len(self.unread), self.unread[0].name),
            )


def find_source(source: SourceConfig, data: DataConfig, bits: bool = False) -> Source:
    """For `bits`, a file is taken as it is unless a format is named."""
    kind = source.format or ("auto" if data.format == "events" else data.format)
    assert kind != "tokens"
    options = ReadOptions(
        "raw" if bits and kind == "auto" else kind,
        source.encoding or data.encoding,
        source.quotes or data.quotes,
    )
    label, field = ", ".join(source.path), source.text_field or data.text_field
    renaming = data.rename | source.rename
    listing = list_files(source, data)
    listing.report(label)
    readers: list[Reader] = []
    for location in source.path:
        if _is_builtin(location):
            readers += [_Builtin(name) for name in CORPORA if location in (name, BUILTIN)]
        elif _is_hub(location):
            readers.append(HubDataset(location.removeprefix(_HUB_PREFIX), source))
    readers += [_File(path, options) for path in listing.files]
    found = Source(label, readers, field, renaming, data.pairs)
    check_keys(source, found.keys_read())
    return found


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


def _first_idle(keys: set[str], effective: Iterable[Collection[str]]) -> str | None:
    """It looks at no more parts than it must, since each look opens a file."""
    parts = iter(effective)
    while keys and (read := next(parts, None)) is not None:
        keys = keys.difference(read)
    return min(keys, default=None)


def list_files(source: SourceConfig, data: DataConfig) -> Listing:
    """A folder gives the files of the source's split. A file that two paths name counts once."""
    files: list[Path] = []
    unread: list[Path] = []
    other_splits: list[str] = []
    has_splits = any(map(_is_hub, source.path))
    for path in _local_paths(source):
        if not path.is_dir():
            files.append(path)
            continue
        dataset, has_splits = _dataset_in(path, source, data), True
        if source.split not in dataset.splits:
            raise UserError(
                f"{path} has no split {source.split!r}; set the source's `split` to one of "
                f"{', '.join(dataset.splits)}, or name its files with a glob"
            )
        if not dataset.splits[source.split]:
            raise UserError(f"{path} holds no files of data in its split {source.split!r}")
        files += dataset.splits[source.split]
        unread += dataset.unread
        other_splits += [name for name in dataset.splits if name != source.split]
    if not has_splits and (source.split != TRAIN or source.subset):
        raise UserError(
            f"`{'subset' if source.subset else 'split'}` has no effect on "
            f"{', '.join(source.path)}, since it is for a dataset's folder or a hub dataset; "
            "remove it from that source"
        )
    for file in files:
        if not file.is_file():
            raise UserError(
                f"{file} is missing, or is a pipe, a device or a broken link; give a regular file"
            )
    return Listing(list(dict.fromkeys(files)), unread, list(dict.fromkeys(other_splits)))


def _local_paths(source: SourceConfig) -> Iterator[Path]:
    """Its files and folders. A folder is passed over if the glob goes on to what is inside it."""
    for location in filter(is_local, source.path):
        paths = matches(location)
        parents = {parent for path in paths for parent in path.parents}
        for path in paths:
            is_empty_match = len(paths) > 1 and path.is_dir() and not any(_walk(path))
            if path not in parents and not is_empty_match:
                yield path


def _dataset_in(folder: Path, source: SourceConfig, data: DataConfig) -> Dataset:
    any_file = (source.format or data.format) == "text" or data.tokenizer == "bits"
    return open_folder(folder, sorted(_walk(folder)), source.subset, any_file)


def with_validation_splits(data: DataConfig) -> DataConfig:
    """A copy in which each source of `data.val` names the split that it is to read."""
    val = data.val and {
        name: source.model_copy(update={"split": _validation_split(source, data)})
        for name, source in data.val.items()
    }
    return data.model_copy(update={"val": val})


def _validation_split(source: SourceConfig, data: DataConfig) -> str:
    """`train` is every source's default, and a stored config has it written out."""
    if source.split != TRAIN:
        return source.split
    names = _split_names(source, data)
    if len(names) == 1:
        return names[0]
    if not names or source.is_given("split"):
        return TRAIN
    return held_out_split(names, ", ".join(source.path))


def _split_names(source: SourceConfig, data: DataConfig) -> list[str]:
    folders = filter(Path.is_dir, _local_paths(source))
    names = [name for folder in folders for name in _dataset_in(folder, source, data).splits]
    for location in filter(_is_hub, source.path):
        names += hub_splits(location.removeprefix(_HUB_PREFIX), source)
    return list(dict.fromkeys(names))


def file_hash(path: Path) -> str:
    try:
        return content_hash(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def anchor_paths(data: DataConfig) -> None:
    """Make local paths absolute, so that a run's config works from any folder.

    It also writes down the split that is chosen for validation, or a resume would read `train`.
    """
    for source in (data.val or {}).values():
        if not source.is_given("split") and len(names := _split_names(source, data)) > 1:
            source.split = held_out_split(names, ", ".join(source.path))
    for source in [*data.train.values(), *(data.val or {}).values()]:
        source.path = [_anchored(location) for location in source.path]
    if data.tokenizer not in ("bpe", "bytes", "bits"):
        data.tokenizer = anchored(data.tokenizer)
    if data.chat_template:
        data.chat_template = anchored(data.chat_template)


def _anchored(location: str) -> str:
    if not is_local(location):
        return location
    path = _local_path(location)
    if path.exists():
        return str(path.absolute())
    return str(Path(glob.escape(str(Path.cwd()))) / path) if glob.has_magic(location) else location


def is_local(location: str) -> bool:
    return not (_is_builtin(location) or _is_hub(location))


def _local_path(location: str) -> Path:
    """Megatron names a `.bin` and its `.idx` without the suffix."""
    path = user_path(location)
    is_prefix = not path.exists() and Path(f"{path}.idx").exists()
    return Path(f"{path}.bin") if is_prefix else path


def _is_builtin(location: str) -> bool:
    return location in (BUILTIN, BUILTIN_EVENTS) or location in CORPORA


def _is_hub(location: str) -> bool:
    if location.startswith(_HUB_PREFIX):
        return True
    return is_hub_id(location) and Path(location).suffix.lower() not in DATA_SUFFIXES


def matches(location: str) -> list[Path]:
    """The files and folders that a local path or a glob names."""
    path = _local_path(location)
    if not (found := [path] if path.exists() else _expand(path)):
        raise UserError(
            f"no file, folder or glob matches {location}; "
            f"for a hub dataset, write {_HUB_PREFIX}OWNER/NAME"
        )
    return sorted(found)


def _expand(pattern: Path) -> list[Path]:
    """Match a glob, taking its leading folders literally where they exist, brackets and all."""
    root = next(parent for parent in [*pattern.parents, Path()] if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    found = [Path(name) for name in names]
    return [
        root / name
        for name in found
        if all(_is_content(root / part) for part in [name, *name.parents[:-1]])
    ]


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = [name for name in subfolders if _is_listed(Path(parent, name))]
        yield from filter(_is_listed, (Path(parent, name) for name in names))


def _is_listed(path: Path) -> bool:
    return not path.name.startswith(".") and _is_content(path)


def _is_content(path: Path) -> bool:
    """Neither clutter, nor what moe-train itself has written among the data."""
    return not (_CLUTTER.fullmatch(path.name) or is_output(path))

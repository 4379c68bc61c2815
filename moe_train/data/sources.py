"""Finds what a source's `path` names: files, a builtin corpus or a hub dataset."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from moe_train.config.data import BUILTIN, DataConfig, SourceConfig
from moe_train.data.cache import content_hash
from moe_train.data.outputs import is_output
from moe_train.data.readers.builtin import CORPORA
from moe_train.data.readers.formats import (
    DATA_SUFFIXES,
    Document,
    ReadOptions,
    as_document,
    read_file,
)
from moe_train.data.readers.hub import HubDataset
from moe_train.data.readers.rows import RowReader
from moe_train.errors import UserError
from moe_train.files import anchored, is_hub_id, user_path

_HUB_PREFIX = "hf:"
_CLUTTER = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*"
    r"|_success|_(common_)?metadata|_(started|committed)_\w+",  # Spark's markers
    re.IGNORECASE,
)


class Reader(Protocol):
    def fingerprint(self) -> str:
        """Changes whenever the documents might."""

    def documents(self, rows: RowReader) -> Iterator[Document]: ...


class Source(NamedTuple):
    label: str
    readers: list[Reader]
    text_field: str
    renaming: dict[str, str | None]
    pairs: bool

    def fingerprint(self) -> object:
        files = sorted(reader.fingerprint() for reader in self.readers)
        return files, self.text_field, sorted(self.renaming.items()), *["pairs"] * self.pairs


class _File(NamedTuple):
    path: Path
    options: ReadOptions

    def fingerprint(self) -> str:
        return repr((file_hash(self.path), "".join(self.path.suffixes[-2:]).lower(), *self.options))

    def documents(self, rows: RowReader) -> Iterator[Document]:
        return read_file(self.path, self.options, rows)


class _Builtin(NamedTuple):
    name: str

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(sorted(CORPORA[self.name]())).encode()).hexdigest()

    def documents(self, rows: RowReader) -> Iterator[Document]:
        return map(as_document, rows.read((text, self.name) for text in CORPORA[self.name]()))


def find_source(source: SourceConfig, data: DataConfig, bits: bool = False) -> Source:
    """For `bits`, a file is taken as it is unless a format is named."""
    kind = source.format or ("auto" if data.format == "events" else data.format)
    assert kind != "tokens"
    options = ReadOptions(
        "raw" if bits and kind == "auto" else kind,
        source.encoding or data.encoding,
        source.quotes or data.quotes,
    )
    readers: list[Reader] = []
    files: dict[Path, None] = {}  # a file that two patterns match counts once
    for location in source.path:
        if _is_builtin(location):
            readers += [_Builtin(name) for name in CORPORA if location in (name, BUILTIN)]
        elif _is_hub(location):
            name = location.removeprefix(_HUB_PREFIX)
            readers.append(HubDataset(name, source))
        else:
            files.update(dict.fromkeys(find_files(location)))
    readers += [_File(path, options) for path in files]
    field = source.text_field or data.text_field
    return Source(", ".join(source.path), readers, field, data.rename | source.rename, data.pairs)


def file_hash(path: Path) -> str:
    try:
        return content_hash(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def anchor_paths(data: DataConfig) -> None:
    """Make local paths absolute, so that a run's config works from any folder."""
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
    return location == BUILTIN or location in CORPORA


def _is_hub(location: str) -> bool:
    if location.startswith(_HUB_PREFIX):
        return True
    return is_hub_id(location) and Path(location).suffix.lower() not in DATA_SUFFIXES


def find_files(location: str) -> list[Path]:
    path = _local_path(location)
    matches = [path] if path.exists() else _expand(path)
    if not matches:
        raise UserError(
            f"no file, folder or glob matches {location}; "
            f"for a hub dataset, write {_HUB_PREFIX}OWNER/NAME"
        )
    files = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
    if not files:
        raise UserError(f"{location} holds no files")
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is a pipe, a device or a broken link; give a regular file")
    return sorted(files)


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

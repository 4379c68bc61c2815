"""Finds what a source's `path` names: files, a builtin corpus or a hub dataset."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from moe_train.config.data import BUILTIN, DataConfig, SourceConfig
from moe_train.data.readers.builtin import CORPORA
from moe_train.data.readers.formats import DATA_SUFFIXES, Document, ReadOptions, read_file
from moe_train.data.readers.hub import HubDataset
from moe_train.errors import UserError
from moe_train.files import anchored, sha256, user_path

_HUB_PREFIX = "hf:"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CLUTTER = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*"
    r"|_success|_(common_)?metadata|_(started|committed)_\w+",  # Spark's markers
    re.IGNORECASE,
)


class Reader(Protocol):
    def fingerprint(self) -> str:
        """Changes whenever the documents might."""

    def documents(self) -> Iterator[Document]: ...


class _File(NamedTuple):
    path: Path
    options: ReadOptions

    def fingerprint(self) -> str:
        return repr((file_hash(self.path), "".join(self.path.suffixes[-2:]).lower(), *self.options))

    def documents(self) -> Iterator[Document]:
        return read_file(self.path, self.options)


class _Builtin(NamedTuple):
    name: str

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(sorted(CORPORA[self.name]())).encode()).hexdigest()

    def documents(self) -> Iterator[Document]:
        return ((text,) for text in CORPORA[self.name]())


def find_readers(source: SourceConfig, data: DataConfig, bits: bool = False) -> list[Reader]:
    """For `bits`, a file is taken as it is unless a format is named."""
    kind = source.format or ("auto" if data.format == "events" else data.format)
    options = ReadOptions(
        "raw" if bits and kind == "auto" else kind,
        source.text_field or data.text_field,
        source.encoding or data.encoding,
    )
    readers: list[Reader] = []
    files: dict[Path, None] = {}  # a file that two patterns match counts once
    for location in source.path:
        if _is_builtin(location):
            readers += [_Builtin(name) for name in CORPORA if location in (name, BUILTIN)]
        elif _is_hub(location):
            name = location.removeprefix(_HUB_PREFIX)
            readers.append(HubDataset(name, source.subset, source.split, options.text_field))
        else:
            files.update(dict.fromkeys(find_files(location)))
    return readers + [_File(path, options) for path in files]


def file_hash(path: Path) -> str:
    try:
        return sha256(path)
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
    if _is_builtin(location) or _is_hub(location):
        return location
    path = user_path(location)
    if path.exists():
        return str(path.absolute())
    return str(Path(glob.escape(str(Path.cwd()))) / path) if glob.has_magic(location) else location


def _is_builtin(location: str) -> bool:
    return location == BUILTIN or location in CORPORA


def _is_hub(location: str) -> bool:
    if location.startswith(_HUB_PREFIX):
        return True
    # A mistyped path should fail as a path, without a trip to the network.
    path = Path(location)
    local = path.parent.is_dir() or path.suffix.lower() in DATA_SUFFIXES
    return bool(_HUB_NAME.fullmatch(location)) and not local


def find_files(location: str) -> list[Path]:
    path = user_path(location)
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
    return [root / name for name in names if not any(map(_CLUTTER.fullmatch, Path(name).parts))]


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = filter(_is_content, subfolders)
        yield from (Path(parent, name) for name in filter(_is_content, names))


def _is_content(name: str) -> bool:
    return not (name.startswith(".") or _CLUTTER.fullmatch(name))

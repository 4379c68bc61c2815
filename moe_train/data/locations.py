"""Tells what a source's `path` names, and finds the files and folders of a local one."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from moe_train.config.data import BUILTIN
from moe_train.data.given_rows import is_stored_rows
from moe_train.data.outputs import is_output
from moe_train.data.readers.formats import (
    DATA_SUFFIXES,
)
from moe_train.errors import UserError
from moe_train.files import is_hub_id, user_path

_HUB_PREFIX = "hf:"
_CLUTTER = re.compile(
    r"__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*"
    r"|_success|_(common_)?metadata|_(started|committed)_\w+",  # Spark's markers
    re.IGNORECASE,
)


def anchored_location(location: str) -> str:
    if not is_local(location):
        return location
    path = _local_path(location)
    if path.exists():
        return str(path.absolute())
    return str(Path(glob.escape(str(Path.cwd()))) / path) if glob.has_magic(location) else location


def is_local(location: str) -> bool:
    return not (is_builtin(location) or is_hub(location))


def _local_path(location: str) -> Path:
    """Return the path. Megatron names a `.bin` and its `.idx` without the suffix."""
    path = user_path(location)
    is_prefix = not path.exists() and Path(f"{path}.idx").exists()
    return Path(f"{path}.bin") if is_prefix else path


def is_builtin(location: str) -> bool:
    return location == BUILTIN or location.startswith(f"{BUILTIN}:")


def is_hub(location: str) -> bool:
    if location.startswith(_HUB_PREFIX):
        return True
    return is_hub_id(location) and Path(location).suffix.lower() not in DATA_SUFFIXES


def hub_name(location: str) -> str:
    return location.removeprefix(_HUB_PREFIX)


def matches(location: str) -> list[Path]:
    """Return the files and folders that a local path or a glob names."""
    path = _local_path(location)
    if is_stored_rows(path) and not path.exists():
        raise UserError(
            f"{location} held rows that were given from Python, and is no longer in the cache; "
            "give the same rows again"
        )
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


def walk(folder: Path) -> Iterator[Path]:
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
    """Return whether it is neither clutter, nor what moe-train has written among the data."""
    return not (_CLUTTER.fullmatch(path.name) or is_output(path))

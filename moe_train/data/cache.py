"""Folders that are built once, and appear only when they are whole."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from moe_train.data.store import StoreInfo
from moe_train.errors import UserError
from moe_train.files import publish_folder, sha256
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)

# Part of every key. Raise it when the same input would give other stores, or be refused.
READING = 3


class Index(NamedTuple):
    stores: list[StoreInfo]
    notes: list[str]  # the build's warnings
    forms: Sequence[str] = ()  # what each source's rows were taken for
    reading: int = READING


def stores_root() -> Path:
    return cache_root() / "tokens"


def write_index(folder: Path, index: Index) -> None:
    """The last thing that a build does."""
    files = (path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): sha256(path) for path in files}
    content = index._asdict() | {"stores": [info._asdict() for info in index.stores]}
    text = json.dumps(content | {"checksums": checksums}, indent=1)
    (folder / "index.json").write_text(text, encoding="utf-8")


def read_index(folder: Path) -> Index:
    content = json.loads((folder / "index.json").read_bytes())
    stores = [StoreInfo(**info) for info in content["stores"]]
    return Index(stores, content["notes"], content.get("forms", ()), content.get("reading", 1))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def is_whole(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / "index.json").read_bytes())["checksums"]
        return all(sha256(folder / name) == checksum for name, checksum in checksums.items())
    except (FileNotFoundError, ValueError, KeyError):
        return False


def cached_folder(key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`. One process builds it, and any others wait for that.

    Repeats the build's warnings.
    """
    folder = stores_root() / digest([READING, key])
    if not is_whole(folder):
        _build(folder, build)
    for note in read_index(folder).notes:
        logger.warning("%s", note)
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    draft = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if is_whole(folder):
                return
            if folder.exists():
                logger.warning("the cached tokens in %s are damaged; making them again", folder)
                shutil.rmtree(folder)
            shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
            draft.mkdir()
            try:
                build(draft)
                publish_folder(draft, folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"cannot write the token cache in {folder.parent}: {error.strerror or error}; "
            "set MOE_TRAIN_CACHE to a writable folder with room"
        ) from error

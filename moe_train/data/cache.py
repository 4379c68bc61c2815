"""Folders that are built once, and appear only when they are whole.

A corpus's folder has its tokenizer and its index. What corpora may share is in `parts`.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from moe_train.data.stamps import Stamp, stamp_of
from moe_train.data.store import StoreInfo
from moe_train.errors import UserError
from moe_train.files import publish_folder, read_sealed_json, sealed_json, sha256
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)

# CachedPart of every key. Raise it when the same input would give other stores, or be refused.
READING = 4
_SMALL_BYTES = 2**16  # to hash such a file takes no longer than to look its hash up

T = TypeVar("T")


class StoreIndex(NamedTuple):
    stores: list[StoreInfo]  # a name is a path from the index's folder
    notes: list[str]  # the build's warnings
    forms: Sequence[str] = ()  # what each source's rows were taken for
    reading: int = READING
    renamed: Sequence[str] = ()  # the names of `data.rename` that the rows have


class CachedPart(NamedTuple):
    folder: Path
    facts: Any  # what its build returned


def stores_root() -> Path:
    return cache_root() / "tokens"


def write_index(folder: Path, index: StoreIndex) -> None:
    """Write the index, which is the last thing that a build does."""
    parts = sorted({str(Path(info.name).parent) for info in index.stores} - {"."})
    stores = [info._asdict() for info in index.stores]
    seal(folder, index._asdict() | {"stores": stores, "parts": parts})


def seal(folder: Path, content: dict[str, Any]) -> None:
    """Write the folder's `index.json`: that content, and checksums of it and of every file."""
    index = folder / "index.json"
    files = (path for path in folder.rglob("*") if path.is_file() and path != index)
    checksums = {path.relative_to(folder).as_posix(): sha256(path) for path in files}
    index.write_text(sealed_json(content | {"checksums": checksums}), encoding="utf-8")


def read_intact(path: Path, key: str) -> dict[str, Any] | None:
    """Return what `sealed_json` wrote with that key, or None if the file is missing or damaged."""
    try:
        content = read_sealed_json(path)
    except (OSError, ValueError):
        return None
    return content if key in content else None


def _content(folder: Path) -> Any:
    return json.loads((folder / "index.json").read_bytes())


def read_index(folder: Path) -> StoreIndex:
    content = _content(folder)
    stores = [StoreInfo(**info) for info in content["stores"]]
    forms = content.get("forms", ())
    reading = content.get("reading", 1)
    return StoreIndex(stores, content["notes"], forms, reading, content.get("renamed", ()))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def remembered(key: object, compute: Callable[[], T]) -> T:
    """Return a small value that JSON can hold, computed once for each key."""
    path = stores_root() / "values" / digest(key)
    if (content := read_intact(path, "value")) is not None:
        known: T = content["value"]
        return known
    value = compute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sealed_json({"value": value}), encoding="utf-8")
    except OSError as error:
        _warn_once(f"cannot write in {path.parent} ({error.strerror}), so each start reads again")
    return value


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def content_hash(path: Path) -> str:
    """Return the file's hash, and read it only if it may have changed since it was last read."""
    return remembered_hash(stamp_of(path), partial(sha256, path))


def remembered_hash(stamp: Stamp, compute: Callable[[], str]) -> str:
    """Return the hash of the file with that stamp, which `compute` gives if it is not known."""
    if stamp.size <= _SMALL_BYTES or stamp.seconds_to_settle():
        return compute()
    return remembered(["sha256", stamp], compute)


def is_whole(folder: Path) -> bool:
    if (content := read_intact(folder / "index.json", "checksums")) is None:
        return False
    parts = (folder / part for part in content.get("parts", ()))
    return _has_checksums(folder, content["checksums"]) and all(map(is_whole, parts))


def _has_checksums(folder: Path, checksums: dict[str, str]) -> bool:
    try:
        return all(content_hash(folder / name) == known for name, known in checksums.items())
    except OSError:
        return False


def cached_folder(key: object, build: Callable[[Path], None], resumable: bool = False) -> Path:
    """Return the folder for `key`. One process builds it, and any others wait for that.

    A `resumable` build finds what it had written when it was interrupted. Repeats the build's
    warnings.
    """
    folder = stores_root() / digest([READING, key])
    if not is_whole(folder):
        _build(folder, build, resumable)
    for note in read_index(folder).notes:
        logger.warning("%s", note)
    return folder


def cached_part(key: object, build: Callable[[Path], object]) -> CachedPart:
    """Return a part's folder and facts. Its build is resumable, and returns what JSON can hold."""
    folder = stores_root() / "parts" / digest([READING, key])
    if not is_whole(folder):
        _build(folder, lambda draft: seal(draft, {"facts": build(draft)}), resumable=True)
    return CachedPart(folder, _content(folder)["facts"])


def _build(folder: Path, build: Callable[[Path], None], resumable: bool) -> None:
    draft = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if is_whole(folder):
                return
            if folder.exists():
                logger.warning("the cached tokens in %s are damaged; making them again", folder)
                shutil.rmtree(folder)
            if not resumable:
                shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
            draft.mkdir(exist_ok=True)
            try:
                build(draft)
                publish_folder(draft, folder)
            except BaseException as error:
                # Input that is mended gets another key, so its draft would never be continued.
                if isinstance(error, UserError) or not resumable:
                    shutil.rmtree(draft, ignore_errors=True)
                raise
            if not is_whole(folder):  # this also notes the hashes, for the next start
                raise OSError(f"{folder.name} does not read back as it was written")
    except OSError as error:
        raise UserError(
            f"cannot write the token cache in {stores_root()}: {error}; remove what is damaged "
            "there, or set MOE_TRAIN_CACHE to a writable folder with room"
        ) from error

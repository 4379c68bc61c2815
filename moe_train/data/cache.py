"""Folders that are built once, and appear only when they are whole."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from moe_train.data.store import StoreInfo
from moe_train.errors import UserError
from moe_train.files import publish_folder
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)


def write_index(folder: Path, stores: list[StoreInfo], notes: list[str]) -> None:
    """The last thing that a build does."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    # Without unused fields, so that a version that lacks them can share the cache.
    infos = [{k: v for k, v in info._asdict().items() if v is not None} for info in stores]
    index = {"stores": infos, "notes": notes, "sizes": sizes}
    (folder / "index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")


def read_index(folder: Path) -> list[StoreInfo]:
    """Also repeats the build's warnings."""
    index = json.loads((folder / "index.json").read_bytes())
    for note in index["notes"]:
        logger.warning("%s", note)
    return [StoreInfo(**info) for info in index["stores"]]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "index.json").read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, json.JSONDecodeError):
        return False


def cached_folder(key: str, build: Callable[[Path], None]) -> Path:
    """The folder for `key`. One process builds it, and any others wait for that."""
    folder = cache_root() / "tokens" / key
    if _is_whole(folder):
        return folder
    draft = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _is_whole(folder):
                return folder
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
    return folder

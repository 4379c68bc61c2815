"""Folders that are built once, and appear only when they are whole."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from moe_train.errors import UserError
from moe_train.files import publish_folder
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)


def cached_folder(
    key: str, build: Callable[[Path], None], is_whole: Callable[[Path], bool]
) -> Path:
    """The folder for `key`. One process builds it, and any others wait for that."""
    folder = cache_root() / "tokens" / key
    if is_whole(folder):
        return folder
    draft = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if is_whole(folder):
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

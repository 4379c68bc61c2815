"""Users' paths, writes that a crash cannot leave half done, and checksums."""

import hashlib
import os
import shutil
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a name that merely starts with one."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def anchored(name: str) -> str:
    """A path that exists, made absolute. Anything else, such as a hub id, as it is."""
    return os.path.abspath(user_path(name)) if user_path(name).exists() else name  # noqa: PTH100


def remove_folder(path: Path) -> None:
    """Of a link to a folder, only the link."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


def publish_folder(draft: Path, final: Path) -> None:
    """Give a finished folder its real name, once all of it is on the disk."""
    for path in [*draft.rglob("*"), draft]:
        flush_to_disk(path)
    draft.rename(final)
    flush_to_disk(final.parent)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

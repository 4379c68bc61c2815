"""Writes that a crash cannot leave half done, and checksums."""

import hashlib
import os
from pathlib import Path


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

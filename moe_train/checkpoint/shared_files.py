"""Checks the large files that checkpoints share, without reading them at every opening.

A file that has matched its checksum is taken to be intact while its inode, size and modification
time stay the same. So a write shows at once, and a copy is read once. What leaves no such trace, as
a failing disk does, is found when that trust runs out. The records are empty files in the cache.
"""

import logging
import os
import re
import time
from pathlib import Path

from moe_train.checkpoint.manifest import FileEntry, damage_of, describe_file
from moe_train.data.cache import digest
from moe_train.mapped_files import Stamp
from moe_train_kernels.machine import cache_root

logger = logging.getLogger(__name__)

ALWAYS_READ_BYTES = 2**24
TRUST_SECONDS = 30 * 24 * 3600
_NEVER = 0.0  # the time of the record of a file that was found damaged
_SLOW_BYTES = 2 * 10**9

_unrecorded: dict[Path, float] = {}  # the times of the records that could not be written


def blob_checksum(path: Path) -> str | None:
    """Return the sha256 by which the hub cache names a snapshot's file, or None for any other.

    The hub links to a blob once that is whole, and never writes to it again. So a blob that is
    newer than its link has been edited, and its name no longer holds.
    """
    if not path.is_symlink():
        return None
    blob = path.readlink()
    is_named = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name if is_named and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns else None


def describe_shared(path: Path) -> FileEntry:
    """Return the entry of a file that has just been written, and trust the file from now on."""
    stamp = Stamp.of(path)
    entry = describe_file(path)
    trust_file(stamp, entry)
    return entry


def damage_of_shared(path: Path, entry: FileEntry) -> str | None:
    """Say what is wrong with a file, if anything is. A large one is read only if it must be."""
    if entry.size <= ALWAYS_READ_BYTES or not path.is_file():
        return damage_of(path, entry)
    stamp = Stamp.of(path)
    if _is_trusted(stamp, entry):
        return None
    if entry.size >= _SLOW_BYTES:
        logger.info("checking %s, which later commands will not have to read", path)
    damage = damage_of(path, entry)
    _record(stamp, entry, _NEVER if damage else time.time())
    return damage


def trust_file(stamp: Stamp, entry: FileEntry) -> None:
    """Record that the file with this stamp has that entry's content."""
    if entry.size > ALWAYS_READ_BYTES:
        _record(stamp, entry, time.time())


def trust_unread(stamp: Stamp, entry: FileEntry) -> None:
    """Take a checksum on the hub's word, or another run's. Any earlier record counts for more."""
    if _trusted_at(_record_of(stamp, entry)) is None:
        trust_file(stamp, entry)


def _record(stamp: Stamp, entry: FileEntry, trusted_at: float) -> None:
    record = _record_of(stamp, entry)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
        os.utime(record, (trusted_at, trusted_at))
    except OSError as error:
        if not _unrecorded:
            message = "cannot write in %s (%s), so each command checks the frozen weights anew"
            logger.warning(message, record.parent, error.strerror)
        _unrecorded[record] = trusted_at


def _is_trusted(stamp: Stamp, entry: FileEntry) -> bool:
    since = _trusted_at(_record_of(stamp, entry))
    return since is not None and time.time() - since < TRUST_SECONDS


def _trusted_at(record: Path) -> float | None:
    if record in _unrecorded:
        return _unrecorded[record]
    try:
        return record.stat().st_mtime
    except OSError:  # the file is then read, as one without a record is
        return None


def _record_of(stamp: Stamp, entry: FileEntry) -> Path:
    return cache_root() / "checked" / digest([*stamp, entry.sha256])

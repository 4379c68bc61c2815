"""Frozen weights take room once in a run: its checkpoints have hard links to the same files.

So each checkpoint is whole, wherever it is copied or moved, and deleting one harms no other.
"""

import logging
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch

from moe_train.checkpoint.manifest import (
    DamagedCheckpoint,
    FileEntry,
    describe_file,
    read_manifest,
)
from moe_train.checkpoint.slices import save_shards, split_for_files
from moe_train.files import flush_to_disk
from moe_train.records import Shard

logger = logging.getLogger(__name__)

FROZEN = "frozen-"


class FrozenFiles:
    """Saves one rank's frozen weights, and remembers them so that later saves need no copy."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._names: dict[int, str] = {}  # of the files, by their places in the split
        self._checked: dict[tuple[str, int, int], FileEntry] = {}  # by name, inode and time
        self._has_warned = False

    def forget_weights(self) -> None:
        """Have the next save read the weights again, since something may have changed them."""
        self._names.clear()

    def save(
        self, draft: Path, shards: Mapping[str, Shard]
    ) -> list[tuple[Path, dict[str, Shard], FileEntry]]:
        """Put the files into a new checkpoint, and return each with what it holds."""
        files = []
        for place, piece in enumerate(split_for_files(shards)):
            if place not in self._names:
                self._names[place] = self._name_for(piece)
            path = draft / self._names[place]
            if not self._link_to_earlier(path):
                save_shards(path, piece)
                flush_to_disk(path)
            files.append((path, piece, self._describe(path)))
        return files

    def _name_for(self, shards: Mapping[str, Shard]) -> str:
        """Name a file by its contents, which other ranks or another dtype would change."""
        checksum = 0
        for key, (_, shape, start, values) in shards.items():
            checksum = zlib.crc32(f"{key} {shape} {start} {values.dtype}".encode(), checksum)
            checksum = zlib.crc32(values.cpu().view(torch.uint8).numpy().data, checksum)
        return f"{FROZEN}{self._rank:05d}-{checksum:08x}.safetensors"

    def _link_to_earlier(self, path: Path) -> bool:
        """Link to the newest other checkpoint's file of that name, and say whether that worked."""
        earlier = max(path.parents[1].glob(f"step-*/{path.name}"), default=None)
        if earlier is None:
            return False
        try:
            if self._describe(earlier) != read_manifest(earlier.parent).files.get(path.name):
                damage = f"{path.name} does not match its checksum"
                raise DamagedCheckpoint.at(earlier.parent, damage)
            path.hardlink_to(earlier)
        except (DamagedCheckpoint, OSError) as error:
            if not self._has_warned:
                logger.warning(
                    "cannot link to the saved frozen weights, so they are saved again: %s",
                    getattr(error, "strerror", None) or error,
                )
            self._has_warned = True
            return False
        return True

    def _describe(self, path: Path) -> FileEntry:
        """Return a file's entry. It is checksummed again only if it has been written to."""
        status = path.stat()
        stamp = path.name, status.st_ino, status.st_mtime_ns
        if stamp not in self._checked:
            self._checked[stamp] = describe_file(path)
        return self._checked[stamp]

"""The files of those frozen weights that `original/` does not have as the run holds them.

They take room once in a run: its checkpoints have hard links to the same files. So each checkpoint
is whole, wherever it is copied or moved, and deleting one harms no other.
"""

import logging
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from moe_train.checkpoint.manifest import DamagedCheckpoint, FileEntry, read_manifest
from moe_train.checkpoint.shared_files import damage_of_shared, describe_shared
from moe_train.checkpoint.slices import save_shards, split_for_files
from moe_train.files import flush_to_disk
from moe_train.records import Shard

logger = logging.getLogger(__name__)

FROZEN = "frozen-"
_AT_ONCE = 2**26  # elements


class FrozenFiles:
    """Saves one rank's frozen weights, and remembers them so that later saves need no copy."""

    def __init__(self, rank: int, let_go: Callable[[Tensor], None] | None = None) -> None:
        """`let_go` takes values that have been read out of memory again, if they are offloaded."""
        self._rank = rank
        self._let_go = let_go
        self._names: dict[int, str] = {}  # of the files, by their places in the split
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
            if place not in self._names:  # other ranks or another dtype would give another name
                checksum = checksum_of(piece)
                self._names[place] = f"{FROZEN}{self._rank:05d}-{checksum:08x}.safetensors"
            path = draft / self._names[place]
            entry = self._link_to_earlier(path)
            if entry is None:
                save_shards(path, piece)
                flush_to_disk(path)
                entry = describe_shared(path)
            files.append((path, piece, entry))
            if self._let_go:
                for shard in piece.values():
                    self._let_go(shard.values)
        return files

    def _link_to_earlier(self, path: Path) -> FileEntry | None:
        """Link to the newest other checkpoint's file of that name, if any, and give its entry."""
        earlier = max(path.parents[1].glob(f"step-*/{path.name}"), default=None)
        if earlier is None:
            return None
        try:
            entry = read_manifest(earlier.parent).files.get(path.name)
            if entry is None or damage_of_shared(earlier, entry):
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
            return None
        return entry


def checksum_of(shards: Mapping[str, Shard]) -> int:
    """Return a quick checksum of some shards' keys, places, dtypes and values."""
    checksum = 0
    for key, (_, shape, start, values) in shards.items():
        checksum = zlib.crc32(f"{key} {shape} {start} {values.dtype}".encode(), checksum)
        for piece in values.split(_AT_ONCE):
            checksum = zlib.crc32(piece.cpu().view(torch.uint8).numpy().data, checksum)
    return checksum

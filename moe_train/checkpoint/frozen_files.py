"""Frozen weights take room once in a run: its checkpoints have hard links to one file.

So each checkpoint is whole, wherever it is copied or moved, and deleting one harms no other.
"""

import logging
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch

from moe_train.checkpoint.manifest import (
    DamagedCheckpoint,
    FileEntry,
    describe_file,
    read_manifest,
)
from moe_train.records import Shard

logger = logging.getLogger(__name__)


def frozen_name(rank: int, shards: Mapping[str, Shard]) -> str:
    """By its contents, which other ranks, a callback or another dtype would change."""
    checksum = 0
    for key, (_, shape, start, values) in shards.items():
        checksum = zlib.crc32(f"{key} {shape} {start} {values.dtype}".encode(), checksum)
        checksum = zlib.crc32(values.cpu().view(torch.uint8).numpy().data, checksum)
    return f"frozen-{rank:05d}-{checksum:08x}.safetensors"


def link_to_earlier(path: Path) -> FileEntry | None:
    """To the newest other checkpoint's file of that name. None if it must be written."""
    earlier = max(path.parents[1].glob(f"step-*/{path.name}"), default=None)
    if earlier is None:
        return None
    try:
        if (entry := describe_file(earlier)) != read_manifest(earlier.parent).files.get(path.name):
            raise DamagedCheckpoint.at(earlier.parent, f"{path.name} does not match its checksum")
        path.hardlink_to(earlier)
    except (DamagedCheckpoint, OSError) as error:
        _warn_once(getattr(error, "strerror", None) or str(error))
        return None
    return entry


@cache
def _warn_once(reason: str) -> None:
    logger.warning("cannot link to the saved frozen weights, so they are saved again: %s", reason)

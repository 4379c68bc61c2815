"""A store's hash, from its files. Checkpoints record it, so the order of its parts is fixed."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from moe_train.data.store import StoreInfo
from moe_train.files import sha256

_BLOCK_BYTES = 2**20


def with_hash(folder: Path, info: StoreInfo) -> StoreInfo:
    digest = hashlib.sha256()
    for data in _hashed(folder, info):
        digest.update(data)
    return info._replace(sha256=digest.hexdigest())


def matches_files(folder: Path, info: StoreInfo) -> bool:
    """Whether the store's files have its hash and, since that leaves them out, its counts."""
    offsets = np.memmap(folder / f"{info.name}.offsets", "<i8", "r")
    counts = info.documents, info.tokens
    has_counts = info.dtype in ("<f4", "u1") or (len(offsets) - 1, offsets[-1]) == counts
    return has_counts and with_hash(folder, info) == info


def _hashed(folder: Path, info: StoreInfo) -> Iterator[bytes]:
    stem = folder / info.name

    def parts(*suffixes: str) -> Iterator[bytes]:
        for suffix in suffixes:
            with Path(f"{stem}.{suffix}").open("rb") as file:
                yield from iter(partial(file.read, _BLOCK_BYTES), b"")

    if info.dtype == "<f4":  # events
        yield sha256(stem.with_suffix(".values")).encode()
        yield from parts("offsets", "scored")
    elif info.dtype == "u1":  # bits
        yield from parts("offsets", "tokens")
    elif info.labels is None:
        yield from parts("tokens", "offsets")
    else:
        width = np.dtype(info.dtype).itemsize
        offsets = (np.frombuffer(data, "<i8").tolist() for data in parts("offsets"))
        with Path(f"{stem}.tokens").open("rb") as ids, Path(f"{stem}.trained").open("rb") as marks:
            for start, end in pairwise(chain.from_iterable(offsets)):
                yield ids.read((end - start) * width) + marks.read(end - start)
        yield from parts("offsets", "firsts")

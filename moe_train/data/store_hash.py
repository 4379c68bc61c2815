"""A store's hash, from its files. Checkpoints record it, so the order of its parts is fixed."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from moe_train.data.store import StoreInfo

_BLOCK_BYTES = 2**20


def with_hash(folder: Path, info: StoreInfo) -> StoreInfo:
    """Return the description of a store of tokens, with the hash of its files."""
    stem = folder / info.name
    if info.labels is None:
        blocks = read_blocks(stem, "tokens", "offsets")
    else:
        blocks = chain(_marked_documents(stem, info), read_blocks(stem, "offsets", "firsts"))
    return info._replace(sha256=hash_of(blocks))


def matches_files(folder: Path, info: StoreInfo) -> bool:
    """Return whether a store of tokens has its hash and, since that leaves them out, its counts."""
    offsets = np.memmap(folder / f"{info.name}.offsets", "<i8", "r")
    has_counts = len(offsets) - 1 == info.documents and offsets[-1] == info.tokens
    return has_counts and with_hash(folder, info) == info


def hash_of(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def read_blocks(stem: Path, *suffixes: str) -> Iterator[bytes]:
    """Yield the content of each `STEM.SUFFIX` in turn."""
    for suffix in suffixes:
        with Path(f"{stem}.{suffix}").open("rb") as file:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")


def _marked_documents(stem: Path, info: StoreInfo) -> Iterator[bytes]:
    """Yield each document's tokens, followed by the marks of those that are trained."""
    width = np.dtype(info.dtype).itemsize
    offsets = (np.frombuffer(block, "<i8").tolist() for block in read_blocks(stem, "offsets"))
    with Path(f"{stem}.tokens").open("rb") as ids, Path(f"{stem}.trained").open("rb") as marks:
        for start, end in pairwise(chain.from_iterable(offsets)):
            yield ids.read((end - start) * width) + marks.read(end - start)

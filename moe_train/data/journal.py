"""Lets a writer that was killed go on from where it had come to."""

import logging
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from moe_train.data.cache import read_intact
from moe_train.files import sealed_json

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 5.0
_BLOCK_BYTES = 2**20

Mark = tuple[int, int]  # how many bytes of a file are saved, and their CRC
_EMPTY: Mark = (0, 0)


class Journal:
    def __init__(self, path: Path, files: list[IO[bytes]], state: Any, marks: list[Mark]) -> None:
        self.files = files
        self.state = state
        self._path = path
        self._marks = marks
        self._saved_at = time.monotonic()

    def reached(self, state: object) -> None:
        """Note that the files go with this state, which JSON can hold. Saves now and then."""
        if time.monotonic() - self._saved_at < _SECONDS_BETWEEN_SAVES:
            return
        for file in self.files:
            file.flush()
            os.fsync(file)
        pairs = zip(self.files, self._marks, strict=True)
        self._marks = [_extended(mark, file, file.tell()) for file, mark in pairs]
        with (draft := self._path.with_suffix(".partial")).open("w", encoding="utf-8") as text:
            text.write(sealed_json({"marks": self._marks, "state": state}))
            text.flush()
            os.fsync(text)
        draft.replace(self._path)
        self._saved_at = time.monotonic()


def _extended(mark: Mark, file: IO[bytes], stop: int) -> Mark:
    """Return the mark of the file up to `stop`, or up to its end if that comes first."""
    size, checksum = mark
    while data := os.pread(file.fileno(), min(_BLOCK_BYTES, stop - size), size):
        size = size + len(data)
        checksum = zlib.crc32(data, checksum)
    return size, checksum


@contextmanager
def journaled(stem: Path, suffixes: list[str], start: object) -> Iterator[Journal]:
    """Open each `STEM.SUFFIX` for appending, as at the last save, or else empty at `start`."""
    path = stem.with_suffix(".journal")
    marks = [_EMPTY] * len(suffixes)
    state = start
    with ExitStack() as stack:
        paths = [stem.with_suffix(f".{suffix}") for suffix in suffixes]
        files: list[IO[bytes]] = [stack.enter_context(file.open("a+b")) for file in paths]
        saved = read_intact(path, "marks")
        if saved and all(map(_begins_as_marked, files, saved["marks"])):
            logger.info("continuing from the tokens in %s", stem.parent)
            marks = saved["marks"]
            state = saved["state"]
        elif path.exists():
            logger.warning("the unfinished tokens in %s are damaged; starting again", stem.parent)
            path.unlink()
        for file, (size, _) in zip(files, marks, strict=True):
            file.seek(file.truncate(size))
        yield Journal(path, files, state, marks)


def _begins_as_marked(file: IO[bytes], mark: Mark) -> bool:
    return _extended(_EMPTY, file, mark[0]) == tuple(mark)

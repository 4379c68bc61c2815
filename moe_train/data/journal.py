"""Lets a writer that was killed go on from where it had come to."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 5.0


class Journal:
    def __init__(self, path: Path, files: list[IO[bytes]], state: Any) -> None:
        self.files, self.state = files, state
        self._path, self._saved_at = path, time.monotonic()

    def reached(self, state: object) -> None:
        """Note that the files go with this state, which JSON can hold. Saves now and then."""
        if time.monotonic() - self._saved_at < _SECONDS_BETWEEN_SAVES:
            return
        for file in self.files:
            file.flush()
            os.fsync(file)
        with (draft := self._path.with_suffix(".partial")).open("w", encoding="utf-8") as text:
            json.dump([[file.tell() for file in self.files], state], text)
            text.flush()
            os.fsync(text)
        draft.replace(self._path)
        self._saved_at = time.monotonic()


@contextmanager
def journaled(stem: Path, suffixes: list[str], start: object) -> Iterator[Journal]:
    """Opens `STEM.SUFFIX` for appending, as at the last save, or else empty and with `start`."""
    path, fresh = stem.with_suffix(".journal"), ([0] * len(suffixes), start)
    sizes, state = json.loads(path.read_bytes()) if path.exists() else fresh
    with ExitStack() as stack:
        paths = [stem.with_suffix(f".{suffix}") for suffix in suffixes]
        files: list[IO[bytes]] = [stack.enter_context(own.open("ab")) for own in paths]
        if any(file.tell() < size for file, size in zip(files, sizes, strict=True)):
            logger.warning("the unfinished tokens in %s are cut short; starting again", stem.parent)
            path.unlink()
            sizes, state = fresh
        elif any(sizes):
            logger.info("continuing from the tokens in %s", stem.parent)
        for file, size in zip(files, sizes, strict=True):
            file.seek(file.truncate(size))
        yield Journal(path, files, state)

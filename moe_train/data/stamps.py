"""Tells from a file's metadata alone that it has not changed."""

import time
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    path: str
    inode: int
    size: int
    modified: int
    changed: int  # which, unlike `modified`, no program can set back

    def seconds_to_settle(self) -> float:
        """Return how long the file system's clock may take to tick, so that a write would show."""
        tick = 0.02 if self.changed % 10**9 else 2.0
        age = time.time() - self.changed / 1e9
        return max(0.0, tick - abs(age))  # a file server's clock may be ahead

    def holds_for(self, path: Path) -> bool:
        return self[1:] == _metadata(path)


def stamp_of(path: Path) -> Stamp:
    return Stamp(str(path.resolve()), *_metadata(path))


def settled_stamp(path: Path) -> Stamp:
    """Return the file's stamp, once any later write is sure to change it."""
    stamp = stamp_of(path)
    if seconds := stamp.seconds_to_settle():
        time.sleep(seconds)
    return stamp


def _metadata(path: Path) -> tuple[int, int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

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
        """Until then the file system's clock may not have ticked, so a write would not show."""
        tick = 0.02 if self.changed % 10**9 else 2.0
        age = time.time() - self.changed / 1e9
        return max(0.0, tick - abs(age))  # a file server's clock may be ahead


def stamp_of(path: Path) -> Stamp:
    stat = path.stat()
    return Stamp(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

"""A user's files, held to the content that the cache's keys were made from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from moe_train.data.cache import content_hash
from moe_train.data.stamps import Stamp, settled_stamp, stamp_of
from moe_train.errors import UserError


class PinnedFile(NamedTuple):
    path: Path
    stamp: Stamp
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with reading(path):
            return cls(path, settled_stamp(path), content_hash(path))

    def check(self) -> None:
        """Refuse what was read of it, if that may be other content than its hash stands for."""
        with reading(self.path):
            stamp = stamp_of(self.path)
            if stamp == self.stamp:
                return
            # A new link or mode changes the stamp too, and does no harm.
            if stamp.modified != self.stamp.modified or content_hash(self.path) != self.sha256:
                raise changed_while_read(self.path)


def changed_while_read(path: Path) -> UserError:
    return UserError(f"{path} has changed while it was being read; start again once it is finished")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read the file into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error

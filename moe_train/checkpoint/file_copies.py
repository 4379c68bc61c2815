"""Gives a run a model's weight files: as hard links, as clones, or else as copies.

A link is safe only to a file that nothing overwrites in place. Copies and their checksums are made
by a thread, a bounded piece at a time.
"""

import hashlib
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from moe_train.checkpoint.manifest import FileEntry
from moe_train.checkpoint.shared_files import trust_file, trust_unread
from moe_train.checkpoint.tensor_files import TensorFile
from moe_train.errors import UserError
from moe_train.files import clone, flush_to_disk, link, writing
from moe_train.mapped_files import Stamp

_PIECE_BYTES = 2**23


class ModelFile(NamedTuple):
    """One of a model's weight files, as it was when the model was opened."""

    file: TensorFile
    sha256: str | None  # known only of one that nothing overwrites: a hub's blob, or a run's file

    @property
    def name(self) -> str:
        return self.file.path.name


class _Task(NamedTuple):
    """A file that the thread must read through."""

    source: ModelFile
    stream: BinaryIO  # opened at once, so that deleting or replacing the file does no harm
    is_cloned: bool  # and so only lacks its checksum


class FileCopies:
    def __init__(self, files: Iterable[ModelFile], folder: Path, held: ExitStack) -> None:
        """Link and clone what can be. When `held` closes, any copying is given up."""
        self._folder = folder
        self._entries: dict[str, FileEntry] = {}
        self._tasks: list[_Task] = []
        self._given_up = threading.Event()
        self._streams = held.enter_context(ExitStack())
        self._thread = held.enter_context(ThreadPoolExecutor(1, "moe-train-copy"))
        self._work: Future[None] | None = None
        held.callback(self._given_up.set)
        for source in files:
            with writing(folder / source.name):
                self._add(source)

    def _add(self, source: ModelFile) -> None:
        path = self._folder / source.name
        stream = self._streams.enter_context(source.file.open())
        is_linked = source.sha256 is not None and link(source.file.path, path)
        is_cloned = not is_linked and clone(stream, path)
        if is_linked or is_cloned:
            _check_unchanged(source, stream)
        if source.sha256 and (is_linked or is_cloned):
            entry = FileEntry(size=source.file.stamp.size, sha256=source.sha256)
            trust_unread(Stamp.of(path), entry)
            self._entries[source.name] = entry
        else:
            self._tasks.append(_Task(source, stream, is_cloned))

    @property
    def bytes_to_read(self) -> int:
        return sum(task.source.file.stamp.size for task in self._tasks)

    @property
    def bytes_to_write(self) -> int:
        return sum(task.source.file.stamp.size for task in self._tasks if not task.is_cloned)

    def start(self) -> None:
        self._work = self._thread.submit(self._do_tasks)

    def has_ended(self, within: float | None) -> bool:
        """Wait at most that many seconds for the thread, and return whether it has ended."""
        assert self._work is not None
        return not wait([self._work], within).not_done

    def entries(self) -> dict[str, FileEntry]:
        """Return each file's entry, once all are on the disk, or raise what stopped the thread."""
        assert self._work is not None
        self._work.result()
        return self._entries

    def _do_tasks(self) -> None:
        with self._streams:
            for task in self._tasks:
                with writing(self._folder / task.source.name):
                    self._do(task)

    def _do(self, task: _Task) -> None:
        source, stream, is_cloned = task
        path = self._folder / source.name
        if is_cloned:
            with path.open("rb") as cloned:
                entry = self._read_through(cloned)
        else:
            with path.open("wb") as copy:
                entry = self._read_through(stream, copy)
            _check_unchanged(source, stream)
        if source.sha256 not in (None, entry.sha256):
            raise UserError(f"{source.file.path} does not match its checksum; fetch it again")
        flush_to_disk(path)
        trust_file(Stamp.of(path), entry)
        trust_file(source.file.stamp, entry)  # by which an export knows the run's base model
        self._entries[source.name] = entry

    def _read_through(self, stream: BinaryIO, copy: BinaryIO | None = None) -> FileEntry:
        digest = hashlib.sha256()
        while piece := stream.read(_PIECE_BYTES):
            if self._given_up.is_set():
                raise CancelledError
            digest.update(piece)
            if copy:
                copy.write(piece)
        return FileEntry(size=stream.tell(), sha256=digest.hexdigest())


def _check_unchanged(source: ModelFile, stream: BinaryIO) -> None:
    if Stamp.of(stream.fileno()) != source.file.stamp:
        raise UserError(
            f"{source.file.path} was overwritten before the run had its own copy; run the command "
            "again once that model is as it should be"
        )

"""Maps files into memory, and tells which bytes of which file are behind a tensor.

It calls libc itself, since Python's `mmap` keeps a descriptor open for each file, and holds the GIL
while the kernel follows its advice.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from moe_train.errors import UserError

# Without it, Linux refuses a copy-on-write mapping that is larger than the machine's memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MAP_FIXED = 0x10
_MAP_FAILED = c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
_libc.madvise.argtypes = c_void_p, c_size_t, c_int

_mappings: weakref.WeakValueDictionary[int, "MappedFile"] = weakref.WeakValueDictionary()


class Stamp(NamedTuple):
    """What changes when a file is written to or replaced."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, file: Path | int) -> Self:
        """Return the stamp of a path or of an open file's descriptor."""
        status = file.stat() if isinstance(file, Path) else os.fstat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class MappedFile:
    """A copy-on-write mapping of a whole file. It lasts as long as any view of it."""

    path: Path
    stamp: Stamp
    address: int

    def __init__(self, file: BinaryIO) -> None:
        self._map(file, None)
        unmap = weakref.finalize(self, _libc.munmap, self.address, self.stamp.size)
        unmap.atexit = False  # another thread may still be reading
        _mappings[self.address] = self

    def move_to(self, copy: BinaryIO) -> None:
        """Put a copy of the file behind all views of it. What was written to them is lost."""
        check_mapped_files([self])
        stamp = Stamp.of(copy.fileno())
        assert stamp.size == self.stamp.size
        if stamp == self.stamp:  # it is a hard link
            self.path = Path(copy.name).absolute()
        else:
            self._map(copy, self.address)

    def _map(self, file: BinaryIO, at: int | None) -> None:
        self.path = Path(file.name).absolute()
        self.stamp = Stamp.of(file.fileno())
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE | (_MAP_FIXED if at else 0)
        self.address = _libc.mmap(at, self.stamp.size, protection, flags, file.fileno(), 0)
        if self.address == _MAP_FAILED:
            raise _last_error(self.path)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        shape = (self.stamp.size,)
        return {"version": 3, "data": (self.address, False), "shape": shape, "typestr": "|u1"}

    def view(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        """Return that many elements from a byte offset on, without reading them."""
        return torch.frombuffer(np.asarray(self), dtype=dtype, count=count, offset=offset)

    def is_overwritten(self) -> bool:
        """Return whether the file has been written to. Deleting or replacing it does no harm."""
        try:
            stamp = Stamp.of(self.path)
        except FileNotFoundError:
            return False
        return stamp.inode == self.stamp.inode and stamp != self.stamp


class FileRange(NamedTuple):
    """Whole pages of a mapped file."""

    file: MappedFile
    offset: int
    size: int

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def address(self) -> int:
        return self.file.address + self.offset

    def advise(self, advice: int) -> None:
        """Tell the kernel how the pages will be used, by one of the `MADV_` constants."""
        if _libc.madvise(self.address, self.size, advice):
            raise _last_error(self.path)


def file_ranges(tensors: Iterable[Tensor]) -> list[FileRange]:
    """Return the pages behind the tensors, with neighbours joined.

    Tensors that are no views of a file are left out, so no advice can cost them their values.
    """
    spans = sorted(_span_of(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel())
    files = sorted(_mappings.values(), key=lambda file: file.address, reverse=True)
    ranges: list[FileRange] = []
    for start, stop in spans:
        while files and files[-1].address + files[-1].stamp.size <= start:
            files.pop()
        if not files or start < files[-1].address:
            continue
        file = files[-1]
        first = start - start % mmap.PAGESIZE - file.address
        end = stop + -stop % mmap.PAGESIZE - file.address
        if ranges and ranges[-1].file is file and first <= ranges[-1].offset + ranges[-1].size:
            earlier = ranges.pop()
            first = earlier.offset
            end = max(end, earlier.offset + earlier.size)
        ranges.append(FileRange(file, first, end - first))
    return ranges


def check_mapped_files(files: Iterable[MappedFile]) -> None:
    """Refuse to go on with files that have changed under their mappings."""
    for file in files:
        if file.is_overwritten():
            raise UserError(
                f"{file.path} has been overwritten while weights were being used from it; restore "
                "it, and run the command again"
            )


def _span_of(tensor: Tensor) -> tuple[int, int]:
    """Return the address of a tensor's first byte, and the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _last_error(path: Path) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number), str(path))

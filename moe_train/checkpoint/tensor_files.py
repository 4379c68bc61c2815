"""Reads and maps the tensors in safetensors files. A file's header is parsed once."""

import hashlib
import json
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe_train.data.cache import remembered_hash
from moe_train.data.stamps import stamp_of
from moe_train.errors import UserError
from moe_train.mapped_files import MappedFile, Stamp, check_mapped_files

ALL = slice(None)
TORCH_DTYPES = {  # by safetensors' names
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}

_LENGTH_BYTES = 8  # a file begins with the length of its header


class UnreadableFile(UserError):
    """A safetensors file that is damaged, or is no longer the one whose header was read."""


class TensorFile:
    """A file as it was when its header was read. It is open only while it is being read."""

    def __init__(self, path: Path, stamp: Stamp) -> None:
        self.path = path
        self.stamp = stamp
        self._mapping: weakref.ref[MappedFile] | None = None

    def open(self) -> BinaryIO:
        """Open it, whatever it has become."""
        with self._reading():
            return self.path.open("rb")

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with self.open() as file, self._reading():
            self._check(file)
            yield file
            self._check(file)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnreadableFile(f"cannot read {self.path} any more: {error.strerror}") from error

    def _check(self, file: BinaryIO) -> None:
        if Stamp.of(file.fileno()) != self.stamp:
            raise UnreadableFile(f"{self.path} has changed since it was opened; start again")

    def deferred_checksum(self) -> Callable[[], str]:
        """Return what gives its sha256, once, even if it has been deleted or replaced by then."""
        with self._reading():
            stamp = stamp_of(self.path)
        file = self.open()

        def checksum() -> str:
            with file, self._reading():
                self._check(file)
                return remembered_hash(stamp, partial(self._hash, file))

        return checksum

    def _hash(self, file: BinaryIO) -> str:
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        self._check(file)
        return str(digest.hexdigest())

    def mapping(self) -> MappedFile:
        mapping = self._mapping() if self._mapping else None
        if mapping is None:
            with self.opened() as file:
                mapping = MappedFile(file)
            self._mapping = weakref.ref(mapping)
        else:
            check_mapped_files([mapping])  # a view past its new end would crash when it is read
        return mapping

    def move_to(self, copy: Path) -> None:
        """Read and map a copy of the file from now on. Existing views move with it."""
        self.path = copy
        with self.open() as file, self._reading():
            self.stamp = Stamp.of(file.fileno())
            if mapping := self._mapping() if self._mapping else None:
                mapping.move_to(file)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its mapping, since another process must make its own."""
        return type(self), (self.path, self.stamp)


class StoredTensor(NamedTuple):
    """Where a tensor lies in a file."""

    file: TensorFile
    key: str
    shape: list[int]
    dtype: str  # as safetensors names it
    offset: int  # of its first byte in the file

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def torch_dtype(self) -> torch.dtype:
        if self.dtype not in TORCH_DTYPES:
            raise UserError(f"{self.path} has {self.key} in {self.dtype}, which cannot be read")
        return TORCH_DTYPES[self.dtype]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.torch_dtype.itemsize

    def viewed(self, shape: list[int], dtype: str | None = None) -> "StoredTensor":
        """Return the same bytes as a tensor of another shape or dtype."""
        other = StoredTensor(self.file, self.key, shape, dtype or self.dtype, self.offset)
        if other.nbytes != self.nbytes:
            raise ValueError(f"{self.key} is {self.shape}, which cannot be viewed as {shape}")
        return other

    def read(self, rows: slice = ALL) -> Tensor:
        """Return a copy of it, or of a run of its first dimension. No page stays mapped."""
        length, *row_shape = self.shape or [1]
        start, stop, _ = rows.indices(length)
        count = max(0, stop - start)
        row_bytes = math.prod(row_shape) * self.torch_dtype.itemsize
        raw = torch.empty(count * row_bytes, dtype=torch.uint8, device="cpu")
        with self.file.opened() as file:
            file.seek(self.offset + start * row_bytes)
            file.readinto(raw.numpy())  # type: ignore[attr-defined]
        return raw.view(self.torch_dtype).view([count, *row_shape] if self.shape else [])

    def map(self) -> Tensor:
        """Return it as a copy-on-write view of its file, or as a copy if it is misaligned."""
        if self.offset % self.torch_dtype.itemsize or not self.numel:
            return self.read()
        return self.file.mapping().view(self.offset, self.numel, self.torch_dtype).view(self.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return a file's tensors by their keys, after making sure that it has all their bytes."""
    try:
        file = TensorFile(path, Stamp.of(path))
        with safe_open(path, "np"), file.opened() as stream:  # the library checks the header
            length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            entries = json.loads(stream.read(length))
    except (OSError, SafetensorError) as error:
        raise UnreadableFile(f"{path} is damaged ({error}); fetch it again") from error
    entries.pop("__metadata__", None)
    start = _LENGTH_BYTES + length
    return {
        key: StoredTensor(file, key, each["shape"], each["dtype"], start + each["data_offsets"][0])
        for key, each in sorted(entries.items())
    }


class TensorFiles:
    """Finds tensors by their file and key, and remembers each file's header."""

    def __init__(self) -> None:
        self._headers: dict[Path, dict[str, StoredTensor]] = {}

    def read(self, path: Path, key: str, rows: slice = ALL) -> Tensor:
        return self._find(path, key).read(rows)

    def map(self, path: Path, key: str) -> Tensor:
        return self._find(path, key).map()

    def _find(self, path: Path, key: str) -> StoredTensor:
        if path not in self._headers:
            self._headers[path] = read_header(path)
        if key not in self._headers[path]:
            raise UnreadableFile(f"{path} lacks {key}")
        return self._headers[path][key]

    def close(self) -> None:
        """Forget the headers. A later read takes the files as they are then."""
        self._headers.clear()

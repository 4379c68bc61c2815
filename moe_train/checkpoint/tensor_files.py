"""Reads safetensors files without parsing a file's header again for each of its tensors."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

ALL = slice(None)

# An open file is mapped into memory, and keeps every page that was read from it.
_MAPPED_BYTES = 2**25


class TensorFiles:
    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._mapped: dict[Path, Any] = {}
        self._bytes_read = 0

    def read(self, path: Path, key: str, rows: slice = ALL) -> Tensor:
        """Read a tensor, or a run of its first dimension. No other result shares its memory."""
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        file = self._open[path]
        tensor: Tensor = file.get_tensor(key) if rows == ALL else file.get_slice(key)[rows]
        self._bytes_read += tensor.nbytes
        if self._bytes_read <= _MAPPED_BYTES:
            return tensor.clone()
        self.close()
        return tensor

    def map(self, path: Path, key: str) -> Tensor:
        """Return a tensor as a copy-on-write view of its file, which it keeps open."""
        if path not in self._mapped:
            self._mapped[path] = safe_open(path, "pt")
        tensor: Tensor = self._mapped[path].get_tensor(key)
        return tensor

    def close(self) -> None:
        """Let go of the files, so that deleting one frees its room. A later read reopens them."""
        self._open.clear()
        self._mapped.clear()
        self._bytes_read = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as a new one, since another process must open the files itself."""
        return type(self), ()

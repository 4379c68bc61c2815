"""Tells where in a file the token ids are, and of which type."""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_train.config.data import TokenDtype
from moe_train.data.pinned_files import reading
from moe_train.data.readers.formats import DATA_SUFFIXES, unread_format
from moe_train.data.tokenised.megatron import MegatronIndex
from moe_train.errors import UserError

_NPY = b"\x93NUMPY"
# llm.c's header is 256 int32s, which begin with a magic number, a version and the count of tokens.
_LLMC = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_MAGICS = tuple(start[:4] for start in _LLMC)
_HEAD_BYTES = 1024
_TEXT = re.compile(r"[^\0-\x08\x0e-\x1f\ufffd]{64,}.?")  # the last character may be cut


class TokenFile(NamedTuple):
    path: Path
    form: str
    dtype: np.dtype[Any]
    header: int  # in bytes
    tokens: int
    idx: MegatronIndex | None = None

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Read those ids, and keep nothing open, since a source may have thousands of files."""
        size = self.dtype.itemsize
        with reading(self.path):
            ids = np.fromfile(self.path, self.dtype, stop - start, "", self.header + start * size)
            if self.path.stat().st_size != self.header + self.tokens * size:
                raise changed_in_use(self.path)
        return ids


def changed_in_use(path: Path) -> UserError:
    return UserError(f"{path} has changed while it was in use; restore it")


def is_described(path: Path) -> bool:
    """Return whether a header or an index shows it to be a token file."""
    return _index_of(path) is not None or _head(path).startswith((_NPY, *_LLMC_MAGICS))


def open_token_file(path: Path, dtype: TokenDtype | None) -> TokenFile:
    """Open a token file. `dtype` is for one that does not state its own."""
    with reading(path):
        head = _head(path)
        if index_path := _index_of(path):
            index = MegatronIndex(index_path)
            return _fitted(path, "Megatron", index.dtype)._replace(idx=index)
        if head.startswith(_NPY):
            return _open_npy(path)
        if head.startswith(_LLMC_MAGICS):
            return _open_llmc(path, head)
        return _open_flat(path, head, dtype)


def _head(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _index_of(path: Path) -> Path | None:
    indexes = (path.with_suffix(suffix) for suffix in (".idx", ".IDX"))
    return next(filter(Path.exists, indexes), None) if path.suffix.lower() == ".bin" else None


def _open_npy(path: Path) -> TokenFile:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise UserError(f"{path} is truncated, or no array of numbers: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}; save the ids as integers in "
            "one dimension, without padding, and with the end token after each document"
        )
    return _fitted(path, "NumPy", array.dtype, array.offset, array.size)


def _open_llmc(path: Path, head: bytes) -> TokenFile:
    if head[:8] not in _LLMC or len(head) < _HEAD_BYTES:
        raise UserError(f"{path} has an llm.c header that is truncated or of an unknown version")
    [stated] = struct.unpack_from("<i", head, 8)
    return _fitted(path, "llm.c", np.dtype(_LLMC[head[:8]]), _HEAD_BYTES, stated)


def _open_flat(path: Path, head: bytes, dtype: TokenDtype | None) -> TokenFile:
    if name := unread_format(path):
        raise UserError(
            f"{path} is in a format that is not read, {name}; save its ids as an array, "
            "or as rows of input_ids"
        )
    is_text = dtype != "uint8" and _TEXT.fullmatch(head.decode(errors="replace"))
    if is_text or path.suffix.lower() in DATA_SUFFIXES:
        raise UserError(
            f"{path} is text, compressed or in a container, not an array of token ids; unpack it, "
            "or give its source another format, such as `format: auto`"
        )
    if dtype is None:
        raise UserError(
            f"{path} has no header or .idx to state the type of its ids; set data.token_dtype "
            "(nanoGPT writes uint16, and a vocabulary above 65,536 needs uint32)"
        )
    flat = _fitted(path, "flat", np.dtype(dtype).newbyteorder("<"))
    # Read too narrowly, every other id would be the empty upper half of one, and pass for a token.
    ids = flat.read(0, min(flat.tokens, 4096))
    if flat.dtype.itemsize < 8 and len(ids) >= 32 and ids[1::2].max() < 4 <= ids[::2].max():
        raise UserError(
            f"every other id in {path} is next to 0, so its ids are wider than "
            f"data.token_dtype={dtype}; set the type that it was written with"
        )
    return flat


def _fitted(
    path: Path, form: str, dtype: np.dtype[Any], header: int = 0, stated: int | None = None
) -> TokenFile:
    tokens, rest = divmod(path.stat().st_size - header, dtype.itemsize)
    if rest:
        raise UserError(f"{path} ends within an id: it is truncated, or its ids are not {dtype}")
    if stated not in (None, tokens):
        raise UserError(
            f"{path} has {tokens:,} tokens, but its header says {stated:,}; copy it again"
        )
    return TokenFile(path, form, dtype, header, tokens)

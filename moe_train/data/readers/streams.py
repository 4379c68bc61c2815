"""Opens a file whatever its compression and text encoding."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

from moe_train import limits
from moe_train.errors import UserError

# pyarrow's streams refuse `zstd --long=31`, and zstandard's take a truncated file for a whole one.
if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")

_GZIP = b"\x1f\x8b"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # the encodings that begin with a byte-order mark


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open the file, decompressed if its first bytes call for it, and then not seekable."""
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_GZIP):
                yield io.BufferedReader(_Limited(gzip.GzipFile(fileobj=file), file))
            elif _ZSTD.match(file.peek()):
                yield io.BufferedReader(_Limited(zstd.ZstdFile(file, options=_LONG_WINDOW), file))
            else:
                yield file
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"{path} is a damaged or truncated archive: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


class _Limited(io.RawIOBase):
    def __init__(self, unpacked: io.BufferedIOBase, packed: IO[bytes]) -> None:
        self._unpacked = unpacked
        self._packed = packed

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        allowed = max(limits.ARCHIVE_BYTES, limits.ARCHIVE_RATIO * self._packed.tell())
        if self._unpacked.tell() > allowed:
            raise too_compressed(self._packed.name, "unpack it first")
        return self._unpacked.readinto(buffer)


def read_head(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(4096)


@contextmanager
def open_text(path: Path, unmarked: str) -> Iterator[TextIO]:
    """Open the file's text, with every line ending as `\\n`.

    A byte-order mark gives its encoding. `unmarked` is that of a file without one.
    """
    head = read_head(path)
    shown = json.detect_encoding(head)
    encoding = shown if shown in _MARKED else unmarked
    is_wide = encoding.startswith(("utf-16", "utf-32"))  # so its text has NUL bytes
    if shown.endswith(("-le", "-be")) and not is_wide:
        raise _binary(path, shown)
    with open_bytes(path) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError as error:
            if b"\0" in head and not is_wide:
                raise _binary(path, "utf-16-le") from error
            raise UserError(
                f"{path}, line {_undecodable_line(path, encoding)}: not valid {encoding} text; "
                "save it as UTF-8, or name its encoding, as in data.encoding=cp1252"
            ) from error


def _undecodable_line(path: Path, encoding: str) -> int | None:
    """Return the number of the first line that does not decode."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    number = 1
    with open_bytes(path) as stream:
        try:
            while block := stream.read(2**20):
                number += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            return number + len(re.findall("\r\n?|\n", before))
        except UnicodeError:  # utf-16 or utf-32 was named, and the byte-order mark is missing
            return number
    return None


def _binary(path: Path, encoding: str) -> UserError:
    return UserError(
        f"{path} is in a binary format, or is text that lacks its byte-order mark; convert it, "
        f"leave it out or, if it is text, name its encoding, as in data.encoding={encoding}"
    )


def lines_of(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, limits.ROW_CHARS + 1), ""), 1):
        if len(line) > limits.ROW_CHARS:
            raise too_long(f"{path}, line {number}")
        yield line


def not_text(path: Path, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}, so it is not text, JSON, CSV, Parquet or Arrow (plain, gzip or zstd); "
        "convert it, or leave it out with a glob such as FOLDER/*.txt"
    )


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: a row has over {limits.ROW_CHARS:,} characters; split it, or give it as a text "
        "file, which may have any length"
    )


def too_compressed(file: Path | str, remedy: str) -> UserError:
    return UserError(
        f"{file} expands to over {limits.ARCHIVE_RATIO} times its size, as no real text does; if "
        f"that is meant, {remedy}"
    )

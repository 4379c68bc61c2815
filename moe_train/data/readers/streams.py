"""Opens a file whatever its compression and text encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import zstandard

from moe_train import limits
from moe_train.errors import UserError

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")

_GZIP = b"\x1f\x8b"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one
_BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_HEAD_BYTES = 4096


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, decompressed if its first bytes call for it."""
    try:
        with path.open("rb") as file:
            magic = file.peek(4)
            if magic.startswith(_GZIP):
                yield io.BufferedReader(_Unpacked(_gzip_blocks(file), file, path))
            elif _ZSTD.match(magic):
                yield io.BufferedReader(_Unpacked(_zstd_blocks(file), file, path))
            else:
                yield file
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise UserError(f"{path} is a damaged or truncated archive: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        magic = file.read(4)
    return magic.startswith(_GZIP) or bool(_ZSTD.match(magic))


def read_head(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(_HEAD_BYTES)


@contextmanager
def open_text(path: Path, default_encoding: str) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark, and with every line ending as `\\n`."""
    encoding = detect_encoding(read_head(path)) or default_encoding
    try:
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding)
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: not valid {encoding} text; "
            "save it as UTF-8, or name its encoding, as in data.encoding=cp1252"
        ) from error


def lines_of(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, limits.ROW_CHARS + 1), ""), 1):
        if len(line) > limits.ROW_CHARS:
            raise too_long(f"{path}, line {number}")
        yield line


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: a row has over {limits.ROW_CHARS:,} characters; split it, or give it as a text "
        "file, which may have any length"
    )


def detect_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the zero bytes of its spaces and line breaks, all on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(2, len(head) // 50, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    number = 1
    with open_bytes(path) as stream:
        text = io.TextIOWrapper(stream, encoding, errors="replace")
        while piece := text.read(2**20):
            good, bad, _ = piece.partition("\ufffd")
            number += good.count("\n")
            if bad:
                break
    return number


class _Unpacked(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes], packed: IO[bytes], path: Path) -> None:
        self._blocks, self._packed, self._path = blocks, packed, path
        self._pending, self._size = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(next(filter(None, self._blocks), b""))
            self._size += len(self._pending)
            if self._size > max(limits.ARCHIVE_BYTES, limits.ARCHIVE_RATIO * self._packed.tell()):
                raise UserError(
                    f"{self._path} expands to over {limits.ARCHIVE_RATIO} times its size, as no "
                    "real text does; if that is meant, unpack it first"
                )
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size


def _gzip_blocks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(gzip.GzipFile(fileobj=file).read, 2**16), b"")


def _zstd_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Reads every frame, and notices a truncated one, which zstandard's own reader does not."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
    frame, data = None, b""
    while data := data or file.read(2**10):  # which can hold 32 MiB
        frame = frame or decompressor.decompressobj()
        yield frame.decompress(data)
        frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError("it ends inside a zstd frame")

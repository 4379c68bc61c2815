"""Opens a file whatever its compression and text encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import zstandard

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
                yield io.BufferedReader(gzip.GzipFile(fileobj=file))
            elif _ZSTD.match(magic):
                yield io.BufferedReader(_ZstdReader(file))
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
    number = 0
    with open_bytes(path) as stream:
        for number, line in enumerate(io.TextIOWrapper(stream, encoding, errors="replace"), 1):
            if "\ufffd" in line:
                return number
    return number


class _ZstdReader(io.RawIOBase):
    """Reads every frame, and notices a truncated one, which zstandard's own reader does not."""

    def __init__(self, file: IO[bytes]) -> None:
        self._blocks = self._decompress(file)
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending:
            self._pending = memoryview(next(filter(None, self._blocks), b""))
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size

    @staticmethod
    def _decompress(file: IO[bytes]) -> Iterator[bytes]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        frame, data = None, b""
        while data := data or file.read(2**14):
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(data)
            frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise EOFError("it ends inside a zstd frame")

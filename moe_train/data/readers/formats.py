"""Tells a file's format from its content and name, and reads its documents."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow
import pyarrow.parquet

from moe_train.config.data import Format
from moe_train.data.readers.conversations import Conversation
from moe_train.data.readers.csv_rows import possible_headers, read_csv
from moe_train.data.readers.json_rows import read_json, read_json_lines
from moe_train.data.readers.rows import Row, find_fields, read_row, require_fields
from moe_train.data.readers.streams import COMPRESSION_SUFFIXES, open_bytes, open_text, read_head
from moe_train.errors import UserError


@dataclass(frozen=True)
class RawFile:
    """A document of any bytes."""

    path: Path

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from iter(partial(file.read, _PIECE_CHARS), b"")


# Text comes in pieces, since a file may not fit in memory.
Document = Iterable[str] | Conversation | RawFile

_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
DATA_SUFFIXES = (".txt", ".text", ".md", *_SUFFIXES, *COMPRESSION_SUFFIXES)

_ROW_READERS = {"jsonl": read_json_lines, "json": read_json, "csv": read_csv}
_FOREIGN = re.compile(rb"PK\x03\x04|%PDF-|\x89PNG|\xff\xd8\xff|\xfd7zXZ|BZh.1AY&|\xd0\xcf\x11\xe0")
_JSON_OBJECT = re.compile(r'(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')
_SNIFF_CHARS = 2**16
_PIECE_CHARS = 2**20


class ReadOptions(NamedTuple):
    format: Literal[Format, "raw"]
    text_field: str
    encoding: str


def read_file(path: Path, options: ReadOptions) -> Iterator[Document]:
    """A document for each row of a structured file, or one for a whole text file."""
    kind = detect_format(path, options) if options.format == "auto" else options.format
    if kind == "raw":
        yield RawFile(path)
    elif kind == "parquet":
        yield from map(as_document, _read_parquet(path, options.text_field))
    elif kind == "text":
        yield _read_text(path, options.encoding)
    else:
        with open_text(path, options.encoding) as file:
            yield from map(as_document, _ROW_READERS[kind](file, path, options.text_field))


def as_document(row: Row) -> Document:
    return (row,) if isinstance(row, str) else row


def detect_format(path: Path, options: ReadOptions) -> Format:
    head = read_head(path)
    named = _SUFFIXES.get(_suffix(path))
    if is_parquet(head):
        return "parquet"
    if is_foreign(head):
        raise _not_text(path, "is in a binary format")
    with open_text(path, options.encoding) as file:
        start = file.read(_SNIFF_CHARS).lstrip()
    first_line = start.partition("\n")[0].strip()
    if named in ("json", "jsonl") or _JSON_OBJECT.match(start):
        # The line reader names a broken row exactly; the other one takes any layout.
        return "jsonl" if first_line.startswith("{") and first_line.endswith("}") else "json"
    return named or ("csv" if _is_table(start, options.text_field) else "text")


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and b"\x15" in head[4:6]  # the magic, then a Thrift field


def is_foreign(head: bytes) -> bool:
    return bool(_FOREIGN.match(head))


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def _is_table(start: str, field: str) -> bool:
    """Whether a file with no telling name starts with a header rather than with prose."""
    first_line, _, rest = start.partition("\n")
    for header in possible_headers([first_line.strip()]):
        if find_fields(header.names, field):
            labels = all(re.fullmatch(r"[\w.:-]{0,40}", name) for name in header.names)
            return labels and len(header.names) > 1 and header.delimiter in rest
    return False


def _read_text(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while piece := file.read(_PIECE_CHARS):
            if "\0" in piece:
                raise _not_text(path, "holds a NUL byte")
            yield piece


def _not_text(path: Path, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}, so it is not text, JSON, CSV or Parquet (plain, gzip or zstd); "
        "convert it, or leave it out with a glob such as FOLDER/*.txt"
    )


def _read_parquet(path: Path, field: str) -> Iterator[Row]:
    with open_parquet(path) as table:
        columns = require_fields(table.schema_arrow.names, field, str(path))
        batches = table.iter_batches(batch_size=1024, columns=columns)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield read_row(row, field, f"{path}, row {number}")


@contextmanager
def open_parquet(path: Path) -> Iterator[pyarrow.parquet.ParquetFile]:
    with open_bytes(path) as stream, tempfile.TemporaryFile() as unpacked:
        if not stream.seekable():
            shutil.copyfileobj(stream, unpacked)  # Parquet is read from its end
            stream = unpacked
        try:
            # Pre-buffering would keep all that has been read in memory.
            yield pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not a readable Parquet file: {error}") from error

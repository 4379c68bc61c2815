"""Tells a file's format from its content and name, and reads its documents."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from moe_train.config.data import Format, Quotes
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.csv_rows import possible_headers, read_csv
from moe_train.data.readers.json_rows import read_json, read_json_lines
from moe_train.data.readers.rows import Records, Row, RowReader
from moe_train.data.readers.streams import COMPRESSION_SUFFIXES, not_text, open_text, read_head
from moe_train.data.readers.token_rows import Tokens
from moe_train.errors import UserError


@dataclass(frozen=True)
class RawFile:
    """A document of any bytes."""

    path: Path

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from iter(partial(file.read, _PIECE_CHARS), b"")


# Text comes in pieces, since a file may not fit in memory.
Document = Iterable[str] | Conversation | Tokens | RawFile

Detected = Literal[Format, "arrow"]

ARROW_MAGIC = b"ARROW1\0\0"  # of a file, which a stream follows
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"

TABLE_FORMATS: dict[str, Detected] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
TEXT_SUFFIXES = (".txt", ".text")
DATA_SUFFIXES = (*TEXT_SUFFIXES, ".md", *TABLE_FORMATS, *COMPRESSION_SUFFIXES)

# The formats of datasets that are not read, each with how its files' names end.
_UNREAD = {
    "MosaicML's MDS": r"\.mds",
    "LitData's": r"^chunk-\d+-\d+(\.zstd)?\.bin",
    "tar or WebDataset": r"\.(tar|tgz)",
    "TFRecord": r"\.tfrecords?(-\d+-of-\d+)?",
    "ArrayRecord": r"\.array_?record(-\d+-of-\d+)?",
    "HDF5": r"\.(h5|hdf5)",
    "Lance": r"\.lance",
    "ORC": r"\.orc",
    "Avro": r"\.avro",
    "SQLite": r"\.(sqlite3?|db3?)",
    "Excel": r"\.xlsx?",
    "a pickle's": r"\.(pt|pth|pkl|pickle)",
    "safetensors": r"\.safetensors",
    "zip": r"\.(zip|npz)",
    "bzip2": r"\.bz2",
    "xz": r"\.xz",
    "LZ4": r"\.lz4",
}

_TOKEN_SUFFIXES = (".bin", ".idx", ".npy", ".ds", ".tokens")
_FOREIGN = re.compile(rb"PK\x03\x04|%PDF-|\x89PNG|\xff\xd8\xff|\xfd7zXZ|BZh.1AY&|\xd0\xcf\x11\xe0")
_JSON_OBJECT = re.compile(r'(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')
_SNIFF_CHARS = 2**16
_PIECE_CHARS = 2**20


class ReadOptions(NamedTuple):
    format: Literal[Format, "raw"]
    encoding: str
    quotes: Quotes


def read_file(path: Path, options: ReadOptions, reader: RowReader) -> Iterator[Document]:
    """Yield a document for each row of a structured file, or one for a whole text file."""
    kind = format_of(path, options, reader)
    if kind == "raw":
        reader.tally.forms["files of bytes"] += 1
        yield RawFile(path)
    elif kind == "text":
        reader.tally.forms["text files"] += 1
        yield _read_text(path, options.encoding)
    else:
        yield from map(as_document, reader.read(read_records(path, options, reader)))


def read_records(path: Path, options: ReadOptions, reader: RowReader) -> Records:
    """Yield the rows of a structured file, as its format gives them."""
    kind = format_of(path, options, reader)
    if kind in ("raw", "text"):
        raise UserError(
            f'{path} is one text, not rows; give JSON Lines such as {{"prompt": "Hello"}}, or a '
            "table with a column prompt"
        )
    if kind in ("parquet", "arrow"):  # pyarrow takes 40 MB, which other formats are spared
        from moe_train.data.readers.arrow import read_arrow
        from moe_train.data.readers.parquet import read_parquet

        yield from (read_parquet if kind == "parquet" else read_arrow)(path, reader)
        return
    with open_text(path, options.encoding) as file:
        if kind == "csv":
            yield from read_csv(file, path, reader, options.quotes)
        else:
            yield from (read_json_lines if kind == "jsonl" else read_json)(file, path)


def as_document(row: Row) -> Document:
    return (row,) if isinstance(row, str) else row


def format_of(path: Path, options: ReadOptions, reader: RowReader) -> Literal[Detected, "raw"]:
    return detect_format(path, options, reader) if options.format == "auto" else options.format


def detect_format(path: Path, options: ReadOptions, reader: RowReader) -> Detected:
    head = read_head(path)
    named = TABLE_FORMATS.get(suffix_of(path))
    if is_parquet(head):
        return "parquet"
    if is_arrow(head) and (named == "arrow" or suffix_of(path) not in _TOKEN_SUFFIXES):
        return "arrow"
    if name := unread_format(path):
        raise not_text(path, f"is in a binary format, {name}")
    if head.startswith(b"\x93NUMPY") or (suffix_of(path) in _TOKEN_SUFFIXES and b"\0" in head):
        raise UserError(
            f"{path} looks like an array of token ids, not text; set data.format=tokens and, "
            "if it has no header, data.token_dtype. If it is text, set data.format=text"
        )
    if is_foreign(head):
        raise not_text(path, "is in a binary format")
    with open_text(path, options.encoding) as file:
        start = file.read(_SNIFF_CHARS).lstrip()
    first_line = start.partition("\n")[0].strip()
    if named in ("json", "jsonl") or _JSON_OBJECT.match(start):
        # The line reader names a broken row exactly; the other one takes any layout.
        return "jsonl" if first_line.startswith("{") and first_line.endswith("}") else "json"
    return named or ("csv" if _is_table(start, reader) else "text")


def is_arrow(head: bytes) -> bool:
    return head.startswith((ARROW_MAGIC, _ARROW_STREAM_MAGIC))


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and b"\x15" in head[4:6]  # the magic, then a Thrift field


def is_foreign(head: bytes) -> bool:
    return bool(_FOREIGN.match(head))


def unread_format(path: Path) -> str | None:
    """Return the format that its name tells of, if that is one which is not read."""
    name = _unpacked_name(path)
    return next((form for form, ending in _UNREAD.items() if re.search(f"{ending}$", name)), None)


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, and before that of any compression."""
    return Path(_unpacked_name(path)).suffix


def _unpacked_name(path: Path) -> str:
    name = Path(path.name.lower())
    return name.stem if name.suffix in COMPRESSION_SUFFIXES else name.name


def _is_table(start: str, reader: RowReader) -> bool:
    """Return whether a file with no telling name starts with a header rather than with prose."""
    first_line, _, rest = start.partition("\n")
    for header in possible_headers([first_line.strip()]):
        if reader.wanted(header.names):
            labels = all(re.fullmatch(r"[\w.:-]{0,40}", name) for name in header.names)
            return labels and len(header.names) > 1 and header.delimiter in rest
    return False


def _read_text(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        while piece := file.read(_PIECE_CHARS):
            if "\0" in piece:
                raise not_text(path, "holds a NUL byte")
            yield piece

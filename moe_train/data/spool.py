"""All of a source as clean UTF-8 in one scratch file, indexed by content.

Later steps read it in any order, with no trace of which file or encoding a document came from.
"""

import hashlib
import os
import re
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.formats import Document, RawFile
from moe_train.data.readers.token_rows import Tokens
from moe_train.data.spans import move_sorted

# A row that is no text begins with a byte that can begin no UTF-8. Before it stands its place.
_KINDS: dict[bytes, type[Conversation | Tokens]] = {b"\xff": Conversation, b"\xfe": Tokens}
_SIGNS = {kind: sign for sign, kind in _KINDS.items()}
_PIECE_BYTES = 2**16
_new_digest = partial(hashlib.blake2b, digest_size=16)
_BLANK_LINES = re.compile(r"\s*\n")
# Byte-level tokenizers never merge across the space before a word, or a line break after one.
_WORD_END = re.compile(rb"(?s:.*)[^\s](?= [A-Za-z\xc3-\xff])|(?s:.*)[A-Za-z0-9](?=\n)")


def write_spool(folder: Path, documents: Iterable[Document]) -> tuple[int, int]:
    """Write `text`, and its `spans` in order of key.

    Return how many documents were kept, and empty.
    """
    kept = empty = end = 0
    with (folder / "text").open("wb") as file, (folder / "unsorted").open("wb") as index:
        for document in documents:
            if isinstance(document, Conversation | Tokens):
                place = os.fsencode(document.place)
                end += file.write(place + struct.pack("<i", len(place)))
            start = end
            digest = _new_digest()
            for data in _encoded(document):
                digest.update(data)
                end += file.write(data)
            if end > start:
                index.write(struct.pack("<16sqq", digest.digest(), start, end - start))
                kept += 1
            else:
                empty += 1
    with (folder / "spans").open("wb") as file:
        move_sorted(folder / "unsorted", file)
    return kept, empty


def key_of(row: Conversation | Tokens) -> bytes:
    """Return the key that a row's span has."""
    return _new_digest(b"".join(_encoded(row))).digest()


class Spool:
    def __init__(self, file: IO[bytes], binary: bool = False) -> None:
        """A `binary` one has any bytes, and so no conversation."""
        self._file = file
        self._binary = binary

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)

    def row(self, start: int, size: int) -> Conversation | Tokens | None:
        """Return the span's conversation or token ids, or None if it is text."""
        kind = None if self._binary else _KINDS.get(self.read(start, 1))
        return kind.from_bytes(self.read(start + 1, size - 1)) if kind else None

    def place(self, start: int) -> str:
        """Return the file and line of a `row`."""
        [size] = struct.unpack("<i", self.read(start - 4, 4))
        return os.fsdecode(self.read(start - 4 - size, size))

    def pieces(self, start: int, size: int) -> Iterator[str]:
        """Yield a span's text, cut if possible where that does not change its tokens."""
        if isinstance(row := self.row(start, size), Conversation):
            yield from (message["content"] for message in row.messages)
            return
        while size:
            data = self.read(start, min(size, _PIECE_BYTES + 1))
            if len(data) < size:
                word = _WORD_END.match(data)
                data = data[: word.end() if word else character_start(data, _PIECE_BYTES)]
            yield data.decode()
            start = start + len(data)
            size = size - len(data)


def character_start(data: bytes, index: int) -> int:
    """Return the start of the UTF-8 character that holds byte `index`."""
    while index and data[index] & 0xC0 == 0x80:
        index -= 1
    return index


def _encoded(document: Document) -> Iterator[bytes]:
    if isinstance(document, RawFile):
        yield from document.pieces()
    elif not isinstance(document, Conversation | Tokens):
        yield from map(str.encode, _trimmed(document))
    elif len(document.ids) > 1 if isinstance(document, Tokens) else document.messages:
        yield _SIGNS[type(document)] + document.to_bytes()


def _trimmed(document: Iterable[str]) -> Iterator[str]:
    """Yield the text without the blank lines before it and the white space after it."""
    held = ""
    started = False
    for piece in document:
        text = piece.rstrip()
        if not text:
            held += piece
            continue
        text, held = held + text, piece[len(text) :]
        blank = None if started else _BLANK_LINES.match(text)
        started = True
        yield text[blank.end() :] if blank else text

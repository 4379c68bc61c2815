"""A source's documents: listed once for each content, and read again only to be tokenised."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moe_train.data.cache import cached_part, is_whole, seal
from moe_train.data.readers.conversation import Conversation
from moe_train.data.readers.formats import Document, RawFile
from moe_train.data.readers.rows import RowReader
from moe_train.data.readers.token_rows import Tokens
from moe_train.data.sources import TextSource
from moe_train.data.spans import Blocks, Spans, joined, read_spans
from moe_train.data.split import choose_held
from moe_train.data.spool import Spool, write_spool
from moe_train.errors import UserError
from moe_train.files import remove_folder
from moe_train.progress import byte_progress


class Findings(NamedTuple):
    documents: int
    has_chats: bool
    has_ids: bool
    summary: str  # of what its rows were taken for
    remarks: dict[str, int]
    renamed: list[str]


class SourceText:
    def __init__(
        self, source: TextSource, scratch: Path, binary: bool, hold: tuple[float, int] | None
    ) -> None:
        """`hold` is the fraction and the most bytes to hold out. Its text goes in `scratch`."""
        self.source = source
        self._scratch = scratch
        self._binary = binary
        self._is_read = False
        key = ["listing", source.fingerprint(), binary, hold]
        self._listing, facts = cached_part(key, partial(self._write_listing, hold))
        self.findings = Findings(*facts)

    def listed(self) -> Blocks:
        """Return its documents in order of key.

        The starts are those of a spool that may be gone.
        """
        return read_spans(self._listing / "spans")

    def held(self) -> Spans:
        return joined(read_spans(self._listing / "held"))

    @contextmanager
    def opened(self) -> Iterator[tuple[Spool, Callable[[], Blocks]]]:
        """Open its spool, and give a function that yields the spans in that."""
        if not (self._is_read or is_whole(self._scratch)):  # an interrupted build may have left it
            remove_folder(self._scratch)
            self._scratch.mkdir(parents=True)
            seal(self._scratch, {"findings": _read(self.source, self._scratch)})
        self._is_read = True
        with (self._scratch / "text").open("rb") as file:
            yield Spool(file, self._binary), partial(read_spans, self._scratch / "spans")

    def _write_listing(self, hold: tuple[float, int] | None, folder: Path) -> object:
        with self.opened() as (spool, blocks):
            held = choose_held(spool, blocks, *hold) if hold else joined([])
        (folder / "held").write_bytes(held.tobytes())
        shutil.copyfile(self._scratch / "spans", folder / "spans")
        return json.loads((self._scratch / "index.json").read_bytes())["findings"]


def _read(source: TextSource, folder: Path) -> Findings:
    kinds: set[type] = set()
    rows = RowReader(source.text_field, source.renaming, source.pairs)

    def counted(text: Iterable[str]) -> Iterator[str]:
        for piece in text:
            advance(len(piece))
            yield piece

    def noted(document: Document) -> Document:
        if source.pairs and not (isinstance(document, Conversation) and document.rejected):
            raise UserError(
                f"{getattr(document, 'place', source.label)}: data.pairs needs a chosen and a "
                "rejected answer in every row; map other names as in data.rename.worse=rejected"
            )
        if isinstance(document, RawFile):
            return document
        if not isinstance(document, Conversation | Tokens):
            return counted(document)
        kinds.add(type(document))
        advance(document.size())
        return document

    with byte_progress(f"reading {source.label}", None) as advance:
        documents = (noted(found) for reader in source.readers for found in reader.documents(rows))
        kept, empty = write_spool(folder, documents)
    tally = rows.tally
    if not kept:
        raise UserError("; ".join([f"{source.label} holds no text", *tally.warnings("in it")]))
    if empty:
        tally.remarks["empty document(s) are left out"] = empty
    has_chats = Conversation in kinds
    has_ids = Tokens in kinds
    return Findings(kept, has_chats, has_ids, tally.summary(), tally.remarks, rows.renamed())

"""Rows that are tokenised already: `input_ids`, and perhaps which of them to learn.

A row may be packed, and then says where its documents end, in any of the usual ways.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_train.data.readers.json_values import decoded, is_filled, parsed
from moe_train.errors import UserError
from moe_train.records import IGNORE

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", *_MASKS)
# Columns that state boundaries: as each token's document, as lengths, or as where documents begin.
_UNITS = ("doc", "document", "seq", "sequence", "segment", "sample", "example", "packed_seq")
_NUMBERS = {f"{unit}_{end}" for unit in _UNITS for end in ("id", "ids", "idx")}
_LENGTHS = {f"{unit}_{end}" for unit in _UNITS for end in ("len", "lens", "length", "lengths")}
_LENGTHS |= {"seqlens", "length", "lengths"}
_STARTS = {f"{unit}_{end}" for unit in _UNITS for end in ("starts", "offsets", "boundaries")}
_STARTS |= {"cu_seqlens", "cu_seq_lens", "cu_seqlens_q", "cu_seq_lens_q", "cu_doc_lens"}
_STARTS |= {"seq_start_id", "boundaries"}
_BOUNDARIES = _NUMBERS | _LENGTHS | _STARTS
COLUMNS = {*_PER_TOKEN, *_BOUNDARIES}
_TOKEN = np.dtype([("id", "<u4"), ("trained", "?")])


@dataclass
class Tokens:
    ids: NDArray[Any]
    trained: NDArray[np.bool_]
    place: str = ""  # for errors. It is not part of the content

    def size(self) -> int:
        return len(self.ids) * _TOKEN.itemsize

    def to_bytes(self) -> bytes:
        return bytes(np.rec.fromarrays([self.ids, self.trained], dtype=_TOKEN).tobytes())

    @classmethod
    def from_bytes(cls, data: bytes) -> "Tokens":
        tokens = np.frombuffer(data, _TOKEN)
        return cls(tokens["id"], tokens["trained"])


def read_tokens(cells: dict[str, Any], place: str) -> list[Tokens]:
    """Return the row's documents. It takes the cells that it uses out of the row."""
    given = [name for name in _PER_TOKEN if is_filled(cells.get(name))]
    lists = {name: _numbers(cells.pop(name), name, place) for name in given}
    ids = lists["input_ids"]
    for name, numbers in lists.items():
        if len(numbers) != len(ids):
            raise UserError(f"{place}: {name} has {len(numbers)} values, and input_ids {len(ids)}")
    labels = lists.get("labels", ids)
    kept = lists.get("attention_mask", np.ones_like(ids)) != 0
    trained = labels != IGNORE
    if (labels != ids)[trained & kept].any():
        raise UserError(
            f"{place}: each label must be the id at its own place, or {IGNORE}; do not shift them"
        )
    if ((ids < 0) | (ids >= 2**32))[kept].any():
        raise UserError(f"{place}: input_ids holds a number that is no token's id")
    for name in lists.keys() & _MASKS:
        trained &= lists[name] != 0

    starts = _document_starts(cells, lists, kept, place)
    pieces = zip(np.split(ids[kept], starts), np.split(trained[kept], starts), strict=True)
    documents = [Tokens(piece, marks, place) for piece, marks in pieces]
    while len(documents) > 1 and _is_padding(documents[-1].ids):
        documents.pop()
    return documents


def says_more_than_text(cells: dict[str, Any], place: str) -> bool:
    """Return whether the row has ids, with masks or boundaries that its text would lose."""
    given = {name: decoded(cells[name], place) for name in cells.keys() & COLUMNS}
    lists = {name: cell for name, cell in given.items() if isinstance(cell, list)}
    if not lists.get("input_ids"):
        return False
    first, *others = read_tokens(lists, place)
    # A collator may leave out the last labels, where the end token is also the padding.
    last_learnt = np.flatnonzero(first.trained).max(initial=0)
    return bool(others) or not first.trained[1:last_learnt].all()


def check_unread_list(cells: dict[str, Any], name: str, spelling: str, place: str) -> None:
    """Refuse a mark for each token in a column whose convention is not known."""
    if len(decoded(cells[name], place)) == len(_numbers(cells["input_ids"], "input_ids", place)):
        raise UserError(
            f"{place}: {spelling} has a value for each token; set data.rename.{spelling}=loss_mask "
            f"if 1 marks those to learn, =labels if {IGNORE} marks the others, or =null"
        )


def _document_starts(
    cells: dict[str, Any], lists: dict[str, NDArray[np.int64]], kept: NDArray[np.bool_], place: str
) -> NDArray[np.intp]:
    """Return where the second and later documents begin, among the tokens that are no padding."""
    ids = lists["input_ids"]
    numberings = [lists["attention_mask"]] if "attention_mask" in lists else []
    if "position_ids" in lists:  # within a document, a position is a fixed way from its place
        numberings.append(kept.cumsum() - lists["position_ids"])
    for name in sorted(cells.keys() & _BOUNDARIES):
        if not isinstance(values := decoded(cells[name], place), list) or not values:
            continue  # such as the length of the whole row
        if name not in _NUMBERS:
            numberings.append(_numbering(_numbers(values, name, place), name, ids, kept, place))
        elif len(values) == len(ids):
            numberings.append(np.array(list(map(str, values))))
        else:
            continue  # it names the documents, but does not say where they are
        del cells[name]
    is_start = np.zeros(int(kept.sum()), bool)
    for numbering in numberings:
        is_start[1:] |= numbering[kept][1:] != numbering[kept][:-1]
    return np.flatnonzero(is_start)


def _numbering(
    values: NDArray[np.int64],
    name: str,
    ids: NDArray[np.int64],
    kept: NDArray[np.bool_],
    place: str,
) -> NDArray[np.intp]:
    """Return each token's document, from the documents' lengths or starts."""
    edges = values.cumsum() if name in _LENGTHS else values
    counts_padding = edges[-1] > kept.sum()
    places = np.arange(len(ids)) if counts_padding else kept.cumsum() - 1
    rest = ids[kept & (places >= edges[-1])]
    is_ordered = (np.diff(edges, prepend=0) >= 0).all() and edges[-1] <= len(ids)
    if not is_ordered or (name in _LENGTHS and not _is_padding(rest)):
        raise UserError(
            f"{place}: {name} is {values.tolist()!r:.60}, which does not divide the row's "
            f"{len(ids)} input_ids into documents; mend it, or set data.rename.{name}=null"
        )
    return edges.searchsorted(places, side="right")


def _is_padding(ids: NDArray[Any]) -> bool:
    return len(np.unique(ids)) <= 1


def _numbers(cell: Any, name: str, place: str) -> NDArray[np.int64]:
    numbers = parsed(cell, name, place)
    if not (isinstance(numbers, list) and all(map(_is_whole, numbers))):
        raise UserError(f"{place}: {name} must be a list of whole numbers; got {cell!r:.60}")
    return np.array(numbers, np.int64)


def _is_whole(number: Any) -> bool:
    """Return whether it is a whole number. A mask is often saved as floats."""
    is_integer = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
    return is_integer and abs(number) < 2**63

"""Rows that are tokenised already: `input_ids`, and perhaps which of them to learn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_train.data.readers.json_values import parsed
from moe_train.errors import UserError
from moe_train.records import IGNORE

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
COLUMNS = {"input_ids", "labels", "attention_mask", *_MASKS}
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


def read_tokens(cells: dict[str, Any], place: str) -> Tokens:
    """Takes the cells that it uses out of the row."""
    lists = {name: _numbers(cells.pop(name), name, place) for name in COLUMNS if cells.get(name)}
    ids = lists["input_ids"]
    for name, numbers in lists.items():
        if len(numbers) != len(ids):
            raise UserError(f"{place}: {name} has {len(numbers)} values, and input_ids {len(ids)}")
    labels, kept = lists.get("labels", ids), lists.get("attention_mask", np.ones_like(ids)) != 0
    trained = labels != IGNORE
    if (labels != ids)[trained & kept].any():
        raise UserError(
            f"{place}: each label must be the id at its own place, or {IGNORE}; do not shift them"
        )
    if ((ids < 0) | (ids >= 2**32))[kept].any():
        raise UserError(f"{place}: input_ids holds a number that is no token's id")
    for name in lists.keys() & _MASKS:
        trained &= lists[name] != 0
    return Tokens(ids[kept], trained[kept], place)


def _numbers(cell: Any, name: str, place: str) -> NDArray[np.int64]:
    numbers = parsed(cell, name, place)
    if not (
        isinstance(numbers, list) and all(isinstance(n, int) and abs(n) < 2**63 for n in numbers)
    ):
        raise UserError(f"{place}: {name} must be a list of whole numbers; got {cell!r:.60}")
    return np.array(numbers, np.int64)

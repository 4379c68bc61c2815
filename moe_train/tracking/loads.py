"""loads.bin: each expert's load at each logged step. docs/file-formats.md describes the format."""

import json
import os
from bisect import bisect_right
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_train.errors import UserError
from moe_train.files import writing

FORMAT_VERSION = 1


class Loads(NamedTuple):
    layers: list[int]
    groups: dict[str, int]  # their sizes, in the experts' order
    records: NDArray[Any]  # `step`, and `load` [M, E], where 1 is an even share of the group's


def append_loads(
    path: Path, step: int, layers: list[int], groups: dict[str, int], load: NDArray[Any]
) -> None:
    with writing(path), path.open("ab") as file:
        if not file.tell():
            header = {"layers": layers, "experts": load.shape[1], "groups": groups}
            line = json.dumps({"format_version": FORMAT_VERSION, **header}) + "\n"
            file.write(line.encode())
        file.write(np.array((step, load), _record(*load.shape)).tobytes())


def read_loads(path: Path) -> Loads | None:
    """Return the loads, memory-mapped, or None if the file has none."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        line = file.readline()
    if not line.endswith(b"\n"):
        return None
    try:
        header = json.loads(line)
        if header["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} is from a newer moe-train; upgrade this one")
        record = _record(len(header["layers"]), header["experts"])
        groups = dict(header["groups"])
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged; delete it, which loses only the heat maps") from error
    count = (path.stat().st_size - len(line)) // record.itemsize
    if not count:
        return None
    return Loads(header["layers"], groups, np.memmap(path, record, "r", len(line), count))


def truncate_loads(path: Path, step: int) -> None:
    """Drop what came after `step`."""
    if not step or (loads := read_loads(path)) is None:
        path.unlink(missing_ok=True)
        return
    records: Any = loads.records
    kept = bisect_right(records["step"], step)
    os.truncate(path, records.offset + kept * records.itemsize)


def _record(layers: int, experts: int) -> np.dtype[Any]:
    return np.dtype([("step", "<i8"), ("load", "<f2", (layers, experts))])

"""Copies a model's safetensors files, with other bytes in some of their tensors."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from moe_train.checkpoint.tensor_files import StoredTensor, read_header
from moe_train.loading.files.model_files import read_json
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.tensor_rows import row_blocks
from moe_train.records import LazyTensor

_WORD = 8  # bytes. A header's length takes one, and the header is padded to whole ones


class EditedFiles:
    """A copy that is being written, a piece at a time. Each tensor keeps its file and its dtype."""

    def __init__(self, weights: WeightFiles, folder: Path, shapes: Mapping[str, list[int]]) -> None:
        """Write the files' headers and their index. `shapes` has any that are to change, by key."""
        self._unwritten = dict(weights.headers)
        self._places: dict[str, StoredTensor] = {}
        by_file = defaultdict(list)
        for key, stored in weights.headers.items():
            by_file[stored.path].append(stored._replace(shape=shapes.get(key, stored.shape)))
        for path, tensors in by_file.items():
            _start_file(folder / path.name, tensors, like=path)
            self._places |= read_header(folder / path.name)
        if weights.index:
            added = sum(self._places[key].nbytes - weights.headers[key].nbytes for key in shapes)
            _copy_index(weights.index, folder / weights.index.name, added)

    def write(self, key: str, tensor: Tensor | LazyTensor) -> None:
        """Give a tensor other bytes. They must be as many as its place has."""
        place = self._places[key]
        pieces = [tensor] if isinstance(tensor, Tensor) else row_blocks(tensor)
        with place.path.open("r+b") as file:
            file.seek(place.offset)
            for piece in pieces:
                file.write(piece.flatten().contiguous().view(torch.uint8).numpy().data)
            assert file.tell() == place.offset + place.nbytes, key
        self._unwritten.pop(key, None)

    def copy_the_rest(self) -> None:
        """Give each tensor that has not been written the bytes that it has in the originals."""
        for key, stored in list(self._unwritten.items()):
            as_bytes = stored.viewed([stored.nbytes], "U8")
            self.write(key, LazyTensor((stored.nbytes,), as_bytes.read))


def _start_file(path: Path, tensors: list[StoredTensor], like: Path) -> None:
    """Write a file's header, with room for its tensors in the order that they had."""
    with safe_open(like, "np") as original:
        metadata = original.metadata()
    entries: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        span = [end, end + tensor.nbytes]
        entries[tensor.key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        end += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _WORD)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_WORD, "little") + header)
        file.truncate(file.tell() + end)


def _copy_index(original: Path, copy: Path, added_bytes: int) -> None:
    index = read_json(original)
    if added_bytes and "total_size" in index.get("metadata", {}):
        index["metadata"]["total_size"] += added_bytes
        copy.write_text(json.dumps(index, indent=2), encoding="utf-8")
    else:
        shutil.copyfile(original, copy)

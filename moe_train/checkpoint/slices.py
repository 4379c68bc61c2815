"""Tensors stored as the runs that each rank held."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moe_train.checkpoint.manifest import DamagedCheckpoint, Slice, TensorEntry
from moe_train.checkpoint.tensor_files import TensorFiles
from moe_train.files import naming_file, usual_mode
from moe_train.records import Shard

FILE_BYTES = 2**30


class SavedSlice(NamedTuple):
    key: str
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    part: Slice


def save_shards(path: Path, shards: Mapping[str, Shard]) -> list[SavedSlice]:
    """Writes no file if they are all empty."""
    if tensors := {key: shard.values for key, shard in shards.items() if len(shard.values)}:
        with naming_file(path), usual_mode(path):
            save_file(tensors, path)
    return slices_in(path, shards)


def slices_in(path: Path, shards: Mapping[str, Shard]) -> list[SavedSlice]:
    saved = []
    for key, (_, shape, start, values) in shards.items():
        if len(values):
            part = Slice(file=path.name, offset=start, length=len(values))
            saved.append(SavedSlice(key, shape, str(values.dtype).removeprefix("torch."), part))
    return saved


def split_for_files(shards: Mapping[str, Shard]) -> list[dict[str, Shard]]:
    """Divide shards among files of bounded size, since all of a file passes through the host."""
    pieces: list[dict[str, Shard]] = []
    room = 0
    for key, shard in shards.items():
        offset = shard.start
        for values in shard.values.split(FILE_BYTES // shard.values.itemsize):
            if not pieces or values.nbytes > room:
                pieces.append({})
                room = FILE_BYTES
            pieces[-1][key] = shard._replace(start=offset, values=values)
            offset += len(values)
            room -= values.nbytes
    return [piece for piece in pieces if any(len(shard.values) for shard in piece.values())]


def tensor_entries(saved: Iterable[SavedSlice]) -> dict[str, TensorEntry]:
    tensors: dict[tuple[str, tuple[int, ...], str], list[Slice]] = {}
    for key, shape, dtype, part in sorted(saved, key=lambda each: each.part.offset):
        tensors.setdefault((key, shape, dtype), []).append(part)
    return {
        key: TensorEntry(shape=shape, slices=slices, dtype=dtype)
        for (key, shape, dtype), slices in tensors.items()
    }


class SliceReader:
    """Reads the tensors whose slices lie in one folder's files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = TensorFiles()

    def run(self, file: str, key: str, start: int, stop: int) -> Tensor:
        try:
            values = self._files.read(self._folder / file, key, slice(start, stop))
        except (OSError, SafetensorError) as error:
            raise DamagedCheckpoint.at(self._folder, f"{file}: {error}") from error
        if values.shape != (stop - start,):
            raise DamagedCheckpoint.at(self._folder, f"{key} in {file} has the wrong length")
        return values

    def whole(self, key: str, entry: TensorEntry) -> Tensor:
        """The result is in fp32, unless it holds whole numbers."""
        parts = [self.run(part.file, key, 0, part.length) for part in entry.slices]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])
        whole = flat.view(entry.shape)
        return whole.float() if whole.is_floating_point() else whole

    def close(self) -> None:
        self._files.close()

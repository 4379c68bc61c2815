"""Writes and reads tensors as slices: the part of each flattened tensor that one rank held."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from moe_train.checkpoint.manifest import (
    DamagedCheckpoint,
    Slice,
    TensorEntry,
    dtype_name,
    named_dtype,
)
from moe_train.checkpoint.tensor_files import TensorFiles, UnreadableFile
from moe_train.files import naming_file, usual_mode
from moe_train.records import Shard
from moe_train_kernels.formats import Encoding

FILE_BYTES = 2**30


class SavedSlice(NamedTuple):
    key: str
    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    place: Slice


def save_shards(path: Path, shards: Mapping[str, Shard]) -> list[SavedSlice]:
    """Write shards under their keys, and return their slices. Empty shards need no file."""
    tensors = {key: shard.values for key, shard in shards.items() if len(shard.values)}
    if tensors:
        with naming_file(path), usual_mode(path):
            save_file(tensors, path)
    return slices_in(path, shards)


def slices_in(path: Path, shards: Mapping[str, Shard]) -> list[SavedSlice]:
    """Return the slices that a file of these shards holds."""
    saved = []
    for key, shard in shards.items():
        if len(shard.values):
            place = Slice(file=path.name, offset=shard.start, length=len(shard.values))
            saved.append(SavedSlice(key, shard.shape, dtype_name(shard.values.dtype), place))
    return saved


def split_for_files(shards: Mapping[str, Shard]) -> list[dict[str, Shard]]:
    """Divide shards among files of bounded size, since all of a file passes through the host."""
    files: list[dict[str, Shard]] = []
    room = 0
    for key, shard in shards.items():
        offset = shard.start
        for values in shard.values.split(_longest_slice(shard)):
            if not files or values.nbytes > room:
                files.append({})
                room = FILE_BYTES
            files[-1][key] = shard._replace(start=offset, values=values)
            offset += len(values)
            room -= values.nbytes
    return [file for file in files if any(len(shard.values) for shard in file.values())]


def _longest_slice(shard: Shard) -> int:
    """Return how many elements a file takes. Those of a cut tensor are whole rows, to be mapped."""
    most = FILE_BYTES // shard.values.itemsize
    row = math.prod(shard.shape[1:])
    return most - most % row if 0 < row <= most < len(shard.values) else most


def tensor_entries(
    saved: Iterable[SavedSlice], encodings: Mapping[str, Encoding] = {}
) -> dict[str, TensorEntry]:
    """Gather all ranks' slices into an entry for each tensor. `encodings` are by key."""
    places: dict[tuple[str, tuple[int, ...], str], list[Slice]] = defaultdict(list)
    for key, shape, dtype, place in sorted(saved, key=lambda each: each.place.offset):
        places[key, shape, dtype].append(place)
    return {
        key: TensorEntry(shape=shape, slices=slices, dtype=dtype, encoding=encodings.get(key))
        for (key, shape, dtype), slices in places.items()
    }


class DerivedEntry(TensorEntry):
    """A tensor that is in no file, but that the migration computes from those that are."""

    sources: dict[str, TensorEntry]
    compute: Callable[..., Tensor]  # takes the sources' values, in order

    @classmethod
    def of(
        cls, shape: tuple[int, ...], compute: Callable[..., Tensor], sources: dict[str, TensorEntry]
    ) -> "DerivedEntry":
        return cls.model_construct(shape=shape, slices=[], sources=sources, compute=compute)


class SliceReader:
    """Reads the tensors whose slices lie in one folder's files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = TensorFiles()

    def dtype(self, key: str, entry: TensorEntry) -> torch.dtype:
        """Return the dtype that a tensor is stored in. Not every manifest has recorded it."""
        if dtype := named_dtype(entry.dtype):
            return dtype
        if entry.slices:
            return self._read(entry.slices[0].file, key, 0, 1).dtype
        return self.as_stored(key, entry).dtype

    def whole(self, key: str, entry: TensorEntry) -> Tensor:
        """Return a whole tensor: in fp32, unless it holds integers."""
        whole = self.as_stored(key, entry)
        return whole.float() if whole.is_floating_point() else whole

    def as_stored(self, key: str, entry: TensorEntry) -> Tensor:
        """Return a whole tensor in the dtype that it is stored in."""
        if isinstance(entry, DerivedEntry):
            return entry.compute(*(self.as_stored(*source) for source in entry.sources.items()))
        parts = [self._read(place.file, key, 0, place.length) for place in entry.slices]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])
        return flat.view(entry.shape)

    def map(self, key: str, entry: TensorEntry) -> list[Tensor] | None:
        """Return a view of each slice, as a run of the first dimension, or None if one is not."""
        row_shape = entry.shape[1:]
        if not (row_shape and entry.slices):
            return None
        if any(place.length % math.prod(row_shape) for place in entry.slices):
            return None
        views = [self._files.map(self._folder / place.file, key) for place in entry.slices]
        return [view.view(-1, *row_shape) for view in views]

    def fill(self, values: Tensor, start: int, key: str, entry: TensorEntry) -> None:
        """Copy a flattened tensor's elements from `start` on into `values`, and read no others."""
        stop = start + len(values)
        if isinstance(entry, DerivedEntry):
            values.copy_(self.as_stored(key, entry).flatten()[start:stop])
        for place in entry.slices:
            low = max(start, place.offset)
            high = min(stop, place.offset + place.length)
            if low < high:
                overlap = self._read(place.file, key, low - place.offset, high - place.offset)
                values[low - start : high - start] = overlap

    def close(self) -> None:
        self._files.close()

    def _read(self, file: str, key: str, start: int, stop: int) -> Tensor:
        try:
            values = self._files.read(self._folder / file, key, slice(start, stop))
        except UnreadableFile as error:
            raise DamagedCheckpoint.at(self._folder, str(error)) from error
        if values.shape != (stop - start,):
            raise DamagedCheckpoint.at(self._folder, f"{key} in {file} has the wrong length")
        return values

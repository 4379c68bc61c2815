"""Tensors stored as the runs that each rank held."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moe_train.checkpoint.manifest import DamagedCheckpoint, Slice, TensorEntry
from moe_train.files import naming_file, usual_mode
from moe_train.records import Shard

Stored = tuple[str, tuple[int, ...], Slice]  # a tensor's key and shape, and a slice of it


def save_shards(path: Path, shards: Mapping[str, Shard]) -> list[Stored]:
    """Writes no file if they are all empty."""
    if tensors := {key: shard.values for key, shard in shards.items() if len(shard.values)}:
        with naming_file(path), usual_mode(path):
            save_file(tensors, path)
    return slices_in(path, shards)


def slices_in(path: Path, shards: Mapping[str, Shard]) -> list[Stored]:
    return [
        (key, shape, Slice(file=path.name, offset=start, length=len(values)))
        for key, (_, shape, start, values) in shards.items()
        if len(values)
    ]


def tensor_entries(stored: Iterable[Stored]) -> dict[str, TensorEntry]:
    tensors: dict[tuple[str, tuple[int, ...]], list[Slice]] = {}
    for key, shape, part in stored:
        tensors.setdefault((key, shape), []).append(part)
    return {
        key: TensorEntry(shape=shape, slices=sorted(slices, key=lambda part: part.offset))
        for (key, shape), slices in tensors.items()
    }


def read_run(folder: Path, file: str, key: str, start: int, stop: int) -> Tensor:
    try:
        with safe_open(folder / file, "pt") as tensors:
            values: Tensor = tensors.get_slice(key)[start:stop]
    except (OSError, SafetensorError) as error:
        raise DamagedCheckpoint.at(folder, f"{file}: {error}") from error
    if values.shape != (stop - start,):
        raise DamagedCheckpoint.at(folder, f"{key} in {file} has the wrong length")
    return values


def read_whole(folder: Path, key: str, entry: TensorEntry) -> Tensor:
    """In fp32, unless it holds whole numbers."""
    parts = [read_run(folder, part.file, key, 0, part.length) for part in entry.slices]
    whole = (parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0)])).view(
        entry.shape
    )
    return whole.float() if whole.is_floating_point() else whole

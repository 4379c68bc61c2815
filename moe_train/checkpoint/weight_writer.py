"""Writes tensors as a transformers folder has them, holding one file's worth at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Write `model.safetensors` or, if the tensors exceed `shard_bytes`, shards and their index."""
    keys_by_shard: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = 0
    total_bytes = 0

    def flush() -> None:  # under its number, since a shard's name has the count of shards
        save_file(pending, folder / str(len(keys_by_shard)), metadata={"format": "pt"})
        keys_by_shard.append(list(pending))
        pending.clear()

    for key, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > shard_bytes:
            flush()
            pending_bytes = 0
        pending[key] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    count = len(keys_by_shard)
    if count == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(keys_by_shard):
        name = f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / str(number)).rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

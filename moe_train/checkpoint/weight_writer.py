"""Writes tensors as a transformers folder has them, holding one file's worth at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > shard_bytes:
            flush()
            held = 0
        pending[name], held, total = tensor, held + tensor.nbytes, total + tensor.nbytes
    flush()
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        part = f"-{number + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = (folder / str(number)).rename(folder / f"model{part}.safetensors")
        files |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

"""Reads a checkpoint, whatever parallelism strategy wrote it. Only what is asked for is read."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from moe_train.checkpoint.manifest import (
    BATCH,
    TensorEntry,
    model_key,
    optimizer_key,
)
from moe_train.checkpoint.migration import implied_encoding, open_manifest
from moe_train.checkpoint.slices import SliceReader
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.stored import stored_settings
from moe_train.config.validation import validate
from moe_train.engines.engine import Engine
from moe_train.errors import UserError
from moe_train.records import LazyTensor, Shard
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Scattered


class Checkpoint:
    """A checkpoint's settings, state and tensors. `RunSource` makes a model of them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = open_manifest(folder)
        self._slices = SliceReader(folder)

    def config(self) -> Config:
        return validate(stored_settings(self.manifest.config))

    def run_folder(self) -> RunFolder | None:
        """Return the folder of its run, unless it has been moved out of that."""
        folder = RunFolder(self.folder.absolute().parent.parent)
        return folder if folder.is_run() else None

    def metrics(self) -> dict[str, float]:
        """Return each metric's last value. JSON has kept those that were not finite as null."""
        return {k: math.nan if v is None else v for k, v in self.manifest.state["metrics"].items()}

    def batch(self) -> dict[str, Tensor]:
        """Return the tensors that the run's source of batches had left over."""
        return load_file(self.folder / BATCH) if BATCH in self.manifest.files else {}

    def weight_names(self) -> list[str]:
        """Return the names of the model's parameters and buffers, but for the `unchanged`."""
        keys = self.manifest.tensors
        return [key.removeprefix("model/") for key in keys if key.startswith("model/")]

    def weight_shape(self, name: str) -> tuple[int, ...]:
        return self._entry(model_key(name)).shape

    def weight_dtype(self, name: str) -> torch.dtype:
        key = model_key(name)
        return self._slices.dtype(key, self._entry(key))

    def weight_encoding(self, name: str) -> Encoding | None:
        entry = self._entry(model_key(name))
        if entry.encoding or not self.manifest.config["model"].get("quantize"):
            return entry.encoding
        return implied_encoding(entry.shape, self.weight_dtype(name))

    def weight(self, name: str) -> Tensor | LazyTensor:
        """Return a parameter or buffer as it is stored. A matrix is read as its rows are needed."""
        key = model_key(name)
        entry = self._entry(key)
        if len(entry.shape) < 2 or not entry.slices:
            return self._slices.as_stored(key, entry)
        length, *row_shape = entry.shape

        def read(rows: slice) -> Tensor:
            start, stop, _ = rows.indices(length)
            values = torch.empty(stop - start, *row_shape, dtype=self._slices.dtype(key, entry))
            self._slices.fill(values.view(-1), start * math.prod(row_shape), key, entry)
            return values

        return LazyTensor(entry.shape, read)

    def mapped_weight(self, name: str) -> Tensor | Scattered | None:
        """Return a matrix or a stack as views of the files, unless a slice ends amid a row."""
        key = model_key(name)
        parts = self._slices.map(key, self._entry(key))
        if parts is None or len(parts) == 1:
            return parts[0] if parts else None
        encoding = self.weight_encoding(name)
        piece_of = encoding.unpack if encoding else lambda rows: rows
        is_flipped = bool(encoding and encoding.is_flipped)
        if parts[0].ndim == 2:
            return Scattered([tuple(map(piece_of, parts))], is_flipped, is_stack=False)
        if parts[0].ndim == 3:
            return Scattered([(piece_of(expert),) for part in parts for expert in part], is_flipped)
        return None

    def close(self) -> None:
        """Let go of the files. A later read opens them again."""
        self._slices.close()

    def restore_optimizer(self, engine: Engine, beat: Callable[[], None] = lambda: None) -> None:
        """Give the engine's optimizer the stored state. Every rank must call it.

        Args:
            beat: called after each tensor, to tell a watchdog that the run is alive.
        """
        states: dict[str, list[str]] = defaultdict(list)  # their kinds, by the weight's name
        for key in self.manifest.tensors:
            if key.startswith("optimizer/"):
                _, kind, name = key.split("/")
                states[name].append(kind)
        counters = {key: torch.tensor(n) for key, n in self.manifest.optimizer_counters.items()}
        engine.reset_optimizer_state(states, {**counters, **self.manifest.optimizer_numbers})

        def fill() -> None:
            for kind, shards in engine.optimizer_state()[0].items():
                for shard in shards:
                    self._fill(shard, optimizer_key(kind, shard.name))
                    beat()

        engine.ranks.on_each(fill)
        self.close()

    def _fill(self, shard: Shard, key: str) -> None:
        entry = self._entry(key)
        if shard.shape != entry.shape:
            raise UserError(
                f"the model needs {key} as {list(shard.shape)}, but {self.folder} has shape "
                f"{list(entry.shape)}"
            )
        self._slices.fill(shard.values, shard.start, key, entry)

    def _entry(self, key: str) -> TensorEntry:
        if (entry := self.manifest.tensors.get(key)) is None:
            raise UserError(f"the model needs {key}, but {self.folder} lacks it")
        return entry

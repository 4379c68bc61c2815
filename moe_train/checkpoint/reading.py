"""Loads a checkpoint into any layout. Each rank reads only the elements that it needs."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from moe_train.checkpoint.manifest import (
    TOKENIZER,
    DamagedCheckpoint,
    check_files,
    model_key,
    optimizer_key,
    read_manifest,
)
from moe_train.config.schema import Config
from moe_train.config.validation import validate
from moe_train.data.tokenizer import read_tokenizer
from moe_train.engines.engine import Engine
from moe_train.errors import UserError
from moe_train.models.building import allocate, empty_model, saved_buffers, whole_shards
from moe_train.models.routed_lm import RoutedConfig, RoutedForCausalLM
from moe_train.records import Shard


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)

    def check(self, part: int = 0, of: int = 1, with_optimizer: bool = True) -> None:
        """Compare the files with their checksums. Ranks can each take a part of them."""
        names = [n for n in self.manifest.files if with_optimizer or not n.startswith("optimizer")]
        check_files(self.folder, self.manifest, names[part::of])

    def config(self) -> Config:
        return validate(self.manifest.config)

    def metrics(self) -> dict[str, float]:
        """Each one's last value. JSON has kept those that were not finite as null."""
        return {k: math.nan if v is None else v for k, v in self.manifest.state["metrics"].items()}

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return read_tokenizer(self.folder / TOKENIZER)

    def model(self, device: torch.device) -> RoutedForCausalLM:
        """Whole, in fp32, ready to evaluate."""
        model = empty_model(RoutedConfig.from_dict(self.manifest.backbone))
        allocate(model, device)
        self.read_weights([*whole_shards(model.named_parameters()), *saved_buffers(model)])
        model.eval()
        return model

    def read_weights(self, into: Iterable[Shard]) -> None:
        self._fill(into, model_key)

    def restore_weights(self, engine: Engine) -> None:
        shards = [*engine.weights(), *saved_buffers(engine.model)]
        engine.ranks.on_each(lambda: self.read_weights(shards))
        engine.publish_weights()

    def restore_optimizer(self, engine: Engine) -> None:
        keys: dict[str, list[str]] = {}
        for kind, *path in (name.split("/") for name in self.manifest.tensors):
            if kind == "optimizer":
                keys.setdefault(path[1], []).append(path[0])
        engine.reset_optimizer_state(keys, self.manifest.optimizer_counters)

        def fill() -> None:
            for key, shards in engine.optimizer_state()[0].items():
                self._fill(shards, partial(optimizer_key, key))

        engine.ranks.on_each(fill)

    def _fill(self, shards: Iterable[Shard], key_of: Callable[[str], str]) -> None:
        for name, shape, start, values in shards:
            entry = self.manifest.tensors.get(key := key_of(name))
            if entry is None or entry.shape != shape:
                held = "lacks it" if entry is None else f"has shape {list(entry.shape)}"
                raise UserError(f"the model needs {key} as {list(shape)}, but {self.folder} {held}")
            for part in entry.slices:
                low = max(start, part.offset)
                high = min(start + len(values), part.offset + part.length)
                if low < high:
                    stored = self._read(part.file, key, low - part.offset, high - part.offset)
                    values[low - start : high - start] = stored

    def _read(self, file: str, key: str, start: int, stop: int) -> torch.Tensor:
        try:
            with safe_open(self.folder / file, "pt") as tensors:
                values: torch.Tensor = tensors.get_slice(key)[start:stop]
        except (OSError, SafetensorError) as error:
            raise DamagedCheckpoint.at(self.folder, f"{file}: {error}") from error
        if values.shape != (stop - start,):
            raise DamagedCheckpoint.at(self.folder, f"{key} in {file} has the wrong length")
        return values

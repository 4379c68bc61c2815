"""Loads a checkpoint into any layout. Each rank reads only the elements that it needs."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.frozen_files import FROZEN
from moe_train.checkpoint.manifest import (
    TOKENIZER,
    DamagedCheckpoint,
    FileEntry,
    TensorEntry,
    damage_of,
    model_key,
    optimizer_key,
)
from moe_train.checkpoint.migration import open_manifest
from moe_train.checkpoint.original import INDEX, ORIGINAL, Original
from moe_train.checkpoint.slices import SliceReader
from moe_train.config.schema import Config
from moe_train.config.stored import stored_settings
from moe_train.config.validation import validate
from moe_train.data.tokenizer import read_tokenizer
from moe_train.engines.engine import Engine
from moe_train.errors import UserError, first_line
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.architectures import architecture_of, frozen_source
from moe_train.models.builder import allocate, backbone_from, config_from, empty_model, own_tensors
from moe_train.models.finetune.lora import Adapter, add_adapters
from moe_train.models.finetune.narrow_weights import require_quantization
from moe_train.models.finetune.token_rows import row_names, with_token_rows
from moe_train.models.hf.layer import adopt_layers
from moe_train.models.hf.wrappers import TEXT_ONLY, is_text_only
from moe_train.models.initial_weights import saved_buffers, whole_shards
from moe_train.models.moe.selected import selected_names
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.records import Shard
from moe_train.trust import HOW_TO_TRUST, trusts_code
from moe_train_kernels.quantization import FORMATS, expand, full_shape, is_quantized, quantize


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = open_manifest(folder)
        if self.manifest.config.get("model", {}).get("quantize"):
            require_quantization()
        self._slices = SliceReader(folder)
        self._frozen_source = frozen_source(self.manifest.backbone)
        self._adapters: dict[str, Adapter] | None = None

    def check(self, part: int = 0, of: int = 1, with_optimizer: bool = True) -> None:
        """Compare the files with their checksums. Ranks can each take a part of them."""
        names = [n for n in self.manifest.files if with_optimizer or not n.startswith("optimizer")]
        for name in names[part::of]:
            self._check_file(name, self.manifest.files[name])

    def _check_file(self, name: str, entry: FileEntry) -> None:
        """An older checkpoint is no way around damage to a file that they share."""
        if (damage := damage_of(self.folder / name, entry)) is None:
            return
        if not name.startswith((FROZEN, f"{ORIGINAL}/")):
            raise DamagedCheckpoint.at(self.folder, f"{name} {damage}")
        from moe_train.loading.repair import repair  # which opens checkpoints itself

        repair(self, name, entry, damage)

    def config(self) -> Config:
        return validate(stored_settings(self.manifest.config))

    @cached_property
    def _config(self) -> Config:
        return self.config()

    def metrics(self) -> dict[str, float]:
        """Each one's last value. JSON has kept those that were not finite as null."""
        return {k: math.nan if v is None else v for k, v in self.manifest.state["metrics"].items()}

    def tokenizer(self, trusted: bool = False) -> PreTrainedTokenizerBase:
        return read_tokenizer(self.folder / TOKENIZER, trusted or trusts_code())

    def backbone(self, trusted: bool = False) -> PreTrainedConfig:
        """A checkpoint's own word is not enough to run code that came with its model."""
        model, settings = self._config.model, self.manifest.backbone
        if settings.get("model_type") == RoutedConfig.model_type:  # the run's own weights count
            balance = self.manifest.config["balance"]
            settings = settings | {"balance": balance, "router_aux_loss_coef": None}
        was_trusted = self.manifest.config["model"].get("trust_remote_code")
        if not (was_trusted and settings.get("auto_map")):
            if (backbone := backbone_from(settings)) is not None:
                return backbone
            raise UserError(
                f"transformers has no model of type {settings.get('model_type')}; upgrade it"
            )
        if not (trusted or trusts_code()):
            raise UserError(f"this model runs Python code from {model.pretrained}. {HOW_TO_TRUST}")
        source = Pretrained(str(model.pretrained), model.pinned_revision, trusted=True)
        return config_from(type(source.config), settings | {"_name_or_path": source.name})

    @cached_property
    def original(self) -> Original | None:
        """None unless the model keeps a pretrained one's class, and the run recorded its files."""
        if INDEX not in self.manifest.files:
            return None
        return Original(self.folder / ORIGINAL, self._check_file)

    def skeleton(self, trusted: bool = False, whole: bool = False) -> PreTrainedModel:
        """Without memory or adapters. Unless `whole`, a wrapper has only its text model."""
        try:
            backbone = self.backbone(trusted)
            if whole and is_text_only(backbone):
                setattr(backbone, TEXT_ONLY, False)
            model = empty_model(backbone, trusted=trusted or trusts_code())
            model.generation_config.update(**self.manifest.generation)
        except UserError:
            raise
        except Exception as error:  # transformers' checks of a config share no narrower base class
            raise UserError(
                f"cannot build the model that {self.folder} describes: {first_line(error)}"
            ) from error
        return model.eval()

    def model(self, device: torch.device, whole: bool = False) -> PreTrainedModel:
        """In fp32, with any adapters merged, ready to evaluate."""
        model, held = self.skeleton(whole=whole), self.skeleton()
        for name, parameter in held.named_parameters():  # before they take any memory
            if not self._is_elsewhere(name):
                self._entry(model_key(name), tuple(parameter.shape))
        allocate(model, device)
        read, names = self.reader(), own_tensors(held)
        shards = [*whole_shards(model.named_parameters()), *saved_buffers(model)]
        for shard in (shard for shard in shards if shard.name in names):
            shard.values.copy_(read(shard.name, shard.shape).flatten())
        if self.original and (others := [shard for shard in shards if shard.name not in names]):
            self.original.fill(model, others)
        architecture_of(model.config).equip(model, self.tokenizer)
        return model

    def reader(self, trusted: bool = False) -> Callable[..., torch.Tensor]:
        """Reads a whole tensor by name, with any adapter or selected experts merged into it."""
        settings, adapters = self._config.train.lora, self.adapters(trusted)

        def read(name: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
            stored = self.unmerged(name, shape)
            if model_key((names := selected_names(name))[0]) in self.manifest.tensors:
                rows, numbers = map(self.unmerged, names)
                return stored.to(rows.dtype).index_copy(0, numbers.long(), rows)
            if model_key(row_names(name)[0]) in self.manifest.tensors:
                return with_token_rows(name, stored, self.unmerged)
            if (adapter := adapters.get(name)) is None:
                return stored
            return stored + adapter.change(
                self.unmerged(adapter.a), self.unmerged(adapter.b), settings
            )

        return read

    def adapters(self, trusted: bool = False) -> dict[str, Adapter]:
        """By the names of their weights. From now on, `unmerged` also reads their factors."""
        if self._adapters is None:
            self._adapters = self._find_adapters(trusted) if self._config.train.lora.rank else {}
        return self._adapters

    def _find_adapters(self, trusted: bool) -> dict[str, Adapter]:
        model = self.skeleton(trusted)
        if self._config.model.moe.experts:
            adopt_layers(model)
        return add_adapters(model, self._config.train.lora, self.manifest.tensors)

    def rounded(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """As the run would have held those values for that weight, in fp32."""
        form, shape = self._config.model.quantize, self._entry(model_key(name), None).shape
        if form and shape != weight.shape:
            weight = quantize(weight, FORMATS[form])
        return expand(weight, torch.float32)

    def unmerged(self, name: str, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """A whole tensor without its adapter, expanded if it was quantised."""
        if self._is_elsewhere(name):
            return self._frozen.tensor(name).float()
        whole = self._read(model_key(name), shape)
        is_packed = self._config.model.quantize and is_quantized(whole)
        return expand(whole, torch.float32) if is_packed else whole

    def _read(self, key: str, shape: tuple[int, ...] | None) -> torch.Tensor:
        return self._slices.whole(key, self._entry(key, shape))

    def _is_elsewhere(self, name: str) -> bool:
        return bool(self._frozen_source) and model_key(name) not in self.manifest.tensors

    @cached_property
    def _frozen(self) -> Pretrained:
        named = self._frozen_source
        assert named is not None
        files = Pretrained(named.name, named.revision)
        named.check(files.frozen().sha256)
        return files

    def _entry(self, key: str, shape: tuple[int, ...] | None) -> TensorEntry:
        if (entry := self.manifest.tensors.get(key)) is None:
            raise UserError(f"the model needs {key}, but {self.folder} lacks it")
        packed = FORMATS.get(self.manifest.config["model"].get("quantize"), torch.float32)
        if shape not in (None, entry.shape, full_shape(entry.shape, packed)):
            raise UserError(
                f"the model needs {key} as {list(shape or ())}, but {self.folder} has shape "
                f"{list(entry.shape)}"
            )
        return entry

    def read_weights(self, into: Iterable[Shard]) -> None:
        for shard in into:
            if self._is_elsewhere(shard.name):
                whole = self.unmerged(shard.name).flatten()
                shard.values.copy_(whole[shard.start :][: len(shard.values)])
            else:
                self._fill(shard, model_key(shard.name))

    def restore_weights(self, engine: Engine) -> None:
        shards = [*engine.weights(), *saved_buffers(engine.model)]
        engine.ranks.on_each(lambda: self.read_weights(shards))
        self._slices.close()
        engine.publish_weights()

    def restore_optimizer(self, engine: Engine) -> None:
        keys: dict[str, list[str]] = {}
        for kind, *path in (name.split("/") for name in self.manifest.tensors):
            if kind == "optimizer":
                keys.setdefault(path[1], []).append(path[0])
        counters = {key: torch.tensor(n) for key, n in self.manifest.optimizer_counters.items()}
        engine.reset_optimizer_state(keys, {**counters, **self.manifest.optimizer_numbers})

        def fill() -> None:
            for key, shards in engine.optimizer_state()[0].items():
                for shard in shards:
                    self._fill(shard, optimizer_key(key, shard.name))

        engine.ranks.on_each(fill)
        self._slices.close()

    def _fill(self, shard: Shard, key: str) -> None:
        self._slices.fill(shard.values, shard.start, key, self._entry(key, shard.shape))

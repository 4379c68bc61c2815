"""A run's checkpoint as a `ModelSource`."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.manifest import (
    TOKENIZER,
    DamagedCheckpoint,
    FileEntry,
    Manifest,
    named_dtype,
)
from moe_train.checkpoint.original import INDEX, ORIGINAL, link_original
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.tensor_files import TORCH_DTYPES
from moe_train.config.fields import Precision
from moe_train.config.tree import without
from moe_train.data.cache import digest
from moe_train.data.tokenizer import read_tokenizer
from moe_train.errors import UserError, first_line
from moe_train.loading.files.model_files import ModelFiles
from moe_train.loading.kept_model import KeptModel
from moe_train.loading.original import Original
from moe_train.loading.repair import check_file
from moe_train.loading.source import ModelSource
from moe_train.loading.tensor_rows import in_dtype
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.architectures import frozen_source
from moe_train.models.builder import backbone_from, config_from, own_tensors
from moe_train.models.moe.experts import is_adapter_tensor
from moe_train.models.moe.selected import is_selected
from moe_train.models.mtp.heads import HEADS, is_of_heads
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.records import LazyTensor
from moe_train.trust import HOW_TO_TRUST, trusts_code
from moe_train_kernels.encoder import NAMED_FORMATS, quantize
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Scattered


class RunSource(ModelSource):
    """The model in a checkpoint, whose files have been checked. `open_run` does both.

    It leaves out any MTP heads, which only training and `with_heads` have a use for.
    """

    checkpoint: Checkpoint

    def __init__(
        self, checkpoint: Checkpoint, trusted: bool = False, has_heads: bool = False
    ) -> None:
        self.checkpoint = checkpoint
        self._has_heads = has_heads
        self.name = str(checkpoint.folder)
        self.trusted = trusted or trusts_code()
        self.settings = checkpoint.config()
        self.lora = self.settings.train.lora
        self.is_taken_for_dense = bool(self.lora.rank) and not self.settings.model.moe.experts
        self._unchanged = checkpoint.manifest.unchanged
        stored = {*checkpoint.weight_names(), *self._unchanged}
        self.names = {name for name in stored if has_heads or not is_of_heads(name)}
        self.added = frozenset(
            name for name in self.names if is_adapter_tensor(name) or is_selected(name)
        )
        self._left_out = frozen_source(checkpoint.manifest.backbone)

    def with_heads(self) -> "RunSource":
        if HEADS not in self.checkpoint.manifest.backbone:
            return self
        source = RunSource(self.checkpoint, self.trusted, has_heads=True)
        source.name = self.name
        return source

    @cached_property
    def config(self) -> PreTrainedConfig:
        manifest = self.checkpoint.manifest
        settings = manifest.backbone if self._has_heads else without(manifest.backbone, (HEADS,))
        if settings.get("model_type") == RoutedConfig.model_type:  # the run's own weights count
            balance = manifest.config["balance"]
            settings = settings | {"balance": balance, "router_aux_loss_coef": None}
        if self._has_own_code:
            return self._config_from_its_code(settings)
        try:
            config = backbone_from(settings)
        except Exception as error:  # transformers' checks of a config share no narrower base class
            raise self._unbuildable(error) from error
        if config is None:
            model_type = settings.get("model_type")
            raise UserError(f"transformers has no model of type {model_type}; upgrade it")
        return config

    @property
    def _has_own_code(self) -> bool:
        manifest = self.checkpoint.manifest
        was_trusted = manifest.config["model"].get("trust_remote_code")
        return bool(was_trusted and manifest.backbone.get("auto_map"))

    def _config_from_its_code(self, settings: dict[str, Any]) -> PreTrainedConfig:
        """Return the config of a model that came with code. The run's own trust counts for none."""
        model = self.settings.model
        if not self.trusted:
            raise UserError(f"this model runs Python code from {model.pretrained}. {HOW_TO_TRUST}")
        files = ModelFiles(str(model.pretrained), model.pinned_revision).of_base_model()
        pretrained = TransformersSource(*files, trusted=True, fetch_weights=False)
        return config_from(type(pretrained.config), settings | {"_name_or_path": pretrained.name})

    def skeleton(self) -> PreTrainedModel:
        try:
            return super().skeleton()
        except UserError:
            raise
        except Exception as error:  # the family's own code, on whatever the config holds
            raise self._unbuildable(error) from error

    def _unbuildable(self, error: Exception) -> UserError:
        return UserError(f"cannot build the model that {self.name} describes: {first_line(error)}")

    def tensor(self, name: str) -> Tensor | LazyTensor:
        if self._is_left_out(name):
            return self._frozen_model.tensor(name)
        if not self.is_unchanged(name):
            return self.checkpoint.weight(name)
        stored = self._base.tensor(name)
        return stored if self.encoding(name) else in_dtype(stored, self.stored_dtype(name))

    def encoding(self, name: str) -> Encoding | None:
        if self._is_left_out(name):
            return self._frozen_model.encoding(name)
        if self.is_unchanged(name):
            return self._base.encoding(name)
        return self.checkpoint.weight_encoding(name) if name in self.names else None

    def mapped(self, name: str) -> Tensor | Scattered | None:
        if not self.is_unchanged(name):
            return self.checkpoint.mapped_weight(name) if name in self.names else None
        view = self._base.mapped(name)
        piece = view.pieces[0][0] if isinstance(view, Scattered) else view
        is_cast = isinstance(piece, Tensor) and piece.dtype != self.stored_dtype(name)
        return None if is_cast else view

    def stored_dtype(self, name: str) -> torch.dtype:
        if self._is_left_out(name):
            return super().stored_dtype(name)
        if self.encoding(name):
            return torch.float32
        if self.is_unchanged(name):
            return named_dtype(self._unchanged[name]) or torch.float32
        return self.checkpoint.weight_dtype(name)

    def is_unchanged(self, name: str) -> bool:
        """Return whether a weight is read from the run's copy of its pretrained model's files."""
        return name in self._unchanged

    def origin_of(self, name: str) -> TransformersSource | None:
        return self._base if self.is_unchanged(name) and not self._is_rounded(name) else None

    def _is_rounded(self, name: str) -> bool:
        """Return whether the run holds an unchanged weight in fewer digits than its files have."""
        dtype = self.stored_dtype(name)
        if dtype not in (torch.bfloat16, torch.float16):
            return False
        stored = self._base.weights.stored
        in_files = {TORCH_DTYPES[stored[key].dtype] for key in self._base.conversions.keys_of(name)}
        return any(torch.finfo(own).eps < torch.finfo(dtype).eps for own in in_files)

    def has_files_of(self, pretrained: TransformersSource) -> bool:
        """Return whether the run has that very model's files. It seldom needs to read them."""
        return self.original is not None and self.original.has_files_of(pretrained)

    @property
    def _base(self) -> TransformersSource:
        if not (self.original and self.original.model):
            damage = f"it takes weights from {ORIGINAL}/, which is not a whole model"
            raise DamagedCheckpoint.at(self.checkpoint.folder, damage)
        return self.original.model

    def _is_left_out(self, name: str) -> bool:
        """Return whether a weight is of a frozen model that the checkpoint only names."""
        return self._left_out is not None and name not in self.names

    @cached_property
    def _frozen_model(self) -> TransformersSource:
        assert self._left_out is not None
        model = TransformersSource(self._left_out.name, self._left_out.revision)
        self._left_out.check(model.identity())
        return model

    def dtype(self) -> Precision:
        return self.settings.model.dtype or "fp32"

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return read_tokenizer(self.checkpoint.folder / TOKENIZER, self.trusted)

    def generation(self) -> dict[str, Any]:
        return self.checkpoint.manifest.generation

    def identity(self) -> str:
        return checkpoint_identity(self.checkpoint.manifest)

    def stated_settings(self) -> dict[str, Any]:
        scales = {name: adapter.scale for name, adapter in self.adapters.items()}
        return self.checkpoint.manifest.backbone | {"lora_alpha": scales}

    def check(self) -> None:
        for name, needed in own_tensors(self.outline).items():
            if self._is_left_out(name):
                continue
            shape = self._shape_of(name)
            if shape != needed.shape:
                raise UserError(
                    f"the model needs {name} as {list(needed.shape)}, but {self.name} has shape "
                    f"{list(shape)}"
                )

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Return the shape of the weight that a tensor stands for."""
        if self.is_unchanged(name):
            self._base.check()
            return self._base.conversions.shape_of(name)
        shape = self.checkpoint.weight_shape(name)
        encoding = self.encoding(name)
        is_held = encoding and len(shape) > 1 and shape[-1] == encoding.layout.size
        return encoding.full_shape(shape) if encoding and is_held else shape

    @cached_property
    def original(self) -> Original | None:
        if INDEX not in self.checkpoint.manifest.files:
            return None
        folder = self.checkpoint.folder / ORIGINAL
        return Original(folder, partial(check_file, self.checkpoint), self._open_original)

    def _open_original(self, folder: Path, entries: Mapping[str, FileEntry]) -> KeptModel:
        return KeptModel(folder, entries, self.config, self._has_own_code)

    def keep_original(self, folder: Path) -> None:
        if self.original and self.original.model:
            self.original.model.keep_original(folder)
        elif self.original:
            link_original(self.original.folder, folder)

    def rounded(self, name: str, weight: Tensor) -> Tensor:
        """Return, in fp32, what the run's quantising would have made of a weight's values."""
        encoding = self.encoding(name)
        if encoding and encoding.format in NAMED_FORMATS.values():
            return quantize(weight, encoding.format).decode(torch.float32)
        return weight.float()


def checkpoint_identity(manifest: Manifest) -> str:
    """Return a digest of all of a checkpoint's files but the optimizer's."""
    files = manifest.files
    return digest(sorted(files[name].sha256 for name in files if "optimizer" not in name))

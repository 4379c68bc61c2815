"""A transformers model's files, from the hub or a folder, read one tensor at a time."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion

from moe_train.config.fields import Precision
from moe_train.config.tree import without
from moe_train.errors import UserError, first_line
from moe_train.files import anchored, sha256
from moe_train.loading.files.conversions import Conversions, Read
from moe_train.loading.files.lazy_tensors import lazy_tensor
from moe_train.loading.files.model_files import ModelFiles, read_json
from moe_train.loading.files.weight_files import READABLE_FORMATS, open_weights
from moe_train.models.architectures import Frozen
from moe_train.models.builder import config_from, empty_model, own_tensors, without_memory
from moe_train.models.finetune.narrow_weights import narrowable
from moe_train.models.hf.layer import observe_layers
from moe_train.models.hf.wrappers import is_text_only, mark_text_only
from moe_train.models.transformer.routed_lm import register_auto_classes
from moe_train.records import LazyTensor
from moe_train.trust import HOW_TO_TRUST

# Types that transformers lacks, though their `architectures` name one of its classes.
_SAME_MODEL_AS = {"kimi_k2": "deepseek_v3"}
_PLAIN_FLOATS = ("F16", "BF16", "F32", "F64")


class Pretrained:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        trusted: bool = False,
        wrapped: bool = True,
    ) -> None:
        """Unless it is `wrapped`, a multimodal model is what `AutoModelForCausalLM` makes of it."""
        self.name, self.trusted = anchored(name), trusted
        # All files come from one commit, even if the branch moves meanwhile.
        self.revision = revision = ModelFiles(self.name, revision).commit() or revision
        self.files = ModelFiles(self.name, revision)
        if (path := self.files.find("config.json")) is None:
            raise UserError(f"{name} has no config.json; give a transformers model")
        register_auto_classes()
        try:
            self.config = self._read_config(read_json(path))
        except UserError:
            raise
        except Exception as error:  # its checks of the fields share no narrower base class
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"{name} comes with Python code of its own. {HOW_TO_TRUST}"
                ) from error
            raise UserError(f"cannot use {path}: {first_line(error)}") from error
        self.weights = open_weights(self.files, self.config)
        if wrapped:
            mark_text_only(self.config)
        if trusted and revision:
            self._pin_code()

    def _read_config(self, settings: dict[str, Any]) -> PreTrainedConfig:
        if model_type := _SAME_MODEL_AS.get(settings.get("model_type", "")):
            settings = without(settings, ("auto_map",)) | {"model_type": model_type}
            return config_from(CONFIG_MAPPING[model_type], settings | {"_name_or_path": self.name})
        return AutoConfig.from_pretrained(
            self.name,
            revision=self.revision,
            trust_remote_code=self.trusted,
            attn_implementation=None,
        )

    def _pin_code(self) -> None:
        """transformers takes a model's own code from `main`, unless it has the class already."""
        code = getattr(self.config, "auto_map", {}).get("AutoModelForCausalLM", "")
        is_its_own = code and "--" not in code  # that would name another repository
        if is_its_own and type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            with self._building(), without_memory():
                AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.config), trust_remote_code=True, code_revision=self.revision
                )

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the files anew."""
        return type(self), (self.name, self.revision, self.trusted, is_text_only(self.config))

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model as transformers builds it, without memory."""
        with self._building():
            return empty_model(copy.deepcopy(self.config), trusted=self.trusted)

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the family's own code, on whatever the config holds
            fault = (
                "is not a causal LM"
                if "Unrecognized configuration" in str(error)
                else f"cannot be built from its config.json: {type(error).__name__}"
            )
            raise UserError(f"{self.name} {fault}: {first_line(error)}") from error

    def generation(self) -> dict[str, Any]:
        path = self.files.find("generation_config.json")
        return read_json(path) if path else {}

    def frozen(self) -> Frozen:
        """Pinned to the commit that it is now."""
        digest = hashlib.sha256()
        for path in sorted({stored.path for stored in self.weights.stored.values()}):
            digest.update(sha256(path).encode())
        return Frozen(name=self.name, revision=self.revision, sha256=digest.hexdigest())

    def dtype(self) -> Precision:
        """The narrowest that holds exactly every matrix that a run may hold in 16 bits."""
        model = copy.deepcopy(self.skeleton)
        observe_layers(model)
        names, stored = narrowable(model), self.weights.stored
        kinds = {stored[key].dtype for name in names for key in self.conversions.keys_of(name)}
        return "bf16" if kinds == {"BF16"} else "fp16" if kinds == {"F16"} else "fp32"

    def check(self) -> None:
        """Fetch the weights, and make sure that they are all there, with the right shapes."""
        for name, wanted in own_tensors(self.skeleton).items():
            if wanted.is_floating_point():
                self._refuse_codes(name)
            if (shape := self._assemble(name, self._empty).shape) != wanted.shape:
                fault = f"has {name} as {list(shape)}, not {list(wanted.shape)}"
                raise self._incomplete(name, fault)

    def _refuse_codes(self, name: str) -> None:
        """Quantised values that no format has claimed would be taken for the weights themselves."""
        for key in self.conversions.keys_of(name):
            if (dtype := self.weights.stored[key].dtype) not in _PLAIN_FLOATS:
                raise UserError(
                    f"{self.name} has {key} quantised as {dtype}, but no quantization_config in "
                    f"its config.json says how to read that; give {READABLE_FORMATS}"
                )

    def tensor(self, name: str) -> Tensor:
        """By its name in the model, which may not be its name in the files."""
        return self._assemble(name, self.weights.read)

    def lazy(self, name: str) -> Tensor | LazyTensor:
        """The same, for a reader that can take it in parts. `check` must have passed."""
        return lazy_tensor(self.weights, self.conversions, name)

    @cached_property
    def conversions(self) -> Conversions:
        return Conversions(self.skeleton, self.weights.stored)

    def _assemble(self, name: str, read: Read) -> Tensor:
        if not self.conversions.keys_of(name):
            raise self._incomplete(name, f"lacks {name}")
        try:
            return self.conversions.assemble(name, read)
        except (RuntimeError, ValueError, KeyError) as error:
            raise self._incomplete(name, f"has parts of {name} that do not fit together") from error

    def _incomplete(self, name: str, fault: str) -> UserError:
        keys = revert_weight_conversion(self.skeleton, {name: self.skeleton.state_dict()[name]})
        missing = [key for key in keys if key not in self.weights.stored]
        if 0 < len(missing) < len(keys):
            fault = f"lacks {missing[0]}"
        return UserError(f"{self.name} {fault}, so it does not fit its config.json")

    def _empty(self, key: str) -> Tensor:
        return torch.empty(self.weights.stored[key].shape, device="meta")

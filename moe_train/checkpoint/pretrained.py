"""A transformers model's files, from the hub or a folder, read one tensor at a time."""

import copy
import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
)
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_train.checkpoint.model_files import ModelFiles, read_json
from moe_train.checkpoint.weight_files import open_weights
from moe_train.config.fields import Precision
from moe_train.errors import UserError, first_line
from moe_train.files import anchored, sha256
from moe_train.models.builder import empty_model, own_tensors, without_memory
from moe_train.models.connections.gated_lm import Frozen
from moe_train.models.transformer.routed_lm import register_auto_classes

logger = logging.getLogger(__name__)


class _Recipe(NamedTuple):
    first: str  # of the tensors that it makes
    converter: Any  # None for a tensor that is stored as it is
    sources: list[tuple[str, str | None]]  # each stored tensor, and the pattern that it matched


class Pretrained:
    def __init__(self, name: str, revision: str | None = None, trusted: bool = False) -> None:
        self.name, self.trusted = anchored(name), trusted
        # All files come from one commit, even if the branch moves meanwhile.
        self.revision = revision = ModelFiles(self.name, revision).commit() or revision
        self.files = ModelFiles(self.name, revision)
        if (path := self.files.find("config.json")) is None:
            raise UserError(
                f"model.pretrained: {name} has no config.json; give a transformers model"
            )
        register_auto_classes()
        try:
            self.config = AutoConfig.from_pretrained(
                self.name, revision=revision, trust_remote_code=trusted, attn_implementation=None
            )
        except Exception as error:  # its checks of the fields share no narrower base class
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"{name} comes with Python code of its own. If you trust it, set "
                    "model.trust_remote_code=true"
                ) from error
            raise UserError(f"cannot use {path}: {first_line(error)}") from error
        self._weights = open_weights(self.files, self.config)
        if trusted and revision:
            self._pin_code()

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
        return type(self), (self.name, self.revision, self.trusted)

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
        for path in sorted({stored.path for stored in self._weights.stored.values()}):
            digest.update(sha256(path).encode())
        return Frozen(name=self.name, revision=self.revision, sha256=digest.hexdigest())

    def dtype(self) -> Precision:
        """The narrowest that holds every one of its matrices exactly."""
        kinds = {stored.dtype for stored in self._weights.stored.values() if len(stored.shape) > 1}
        return "bf16" if kinds == {"BF16"} else "fp16" if kinds == {"F16"} else "fp32"

    def check(self) -> None:
        """Fetch the weights, and make sure that they are all there, with the right shapes."""
        for name in own_tensors(self.skeleton):
            shape, wanted = self._assemble(name, on_meta=True).shape, self._state[name].shape
            if shape != wanted:
                raise self._incomplete(name, f"has {name} as {list(shape)}, not {list(wanted)}")
        ignored = self.skeleton._keys_to_ignore_on_load_unexpected or ()
        used = {key for recipe in self._recipes.values() for key, _ in recipe.sources}
        unused = [
            k
            for k in self._weights.stored
            if k not in used and not any(re.search(p, k) for p in ignored)
        ]
        if unused:
            logger.warning(
                "%d tensor(s) of %s are not used, such as %s", len(unused), self.name, unused[0]
            )

    def tensor(self, name: str) -> Tensor:
        """By its name in the model, which may not be its name in the files."""
        return self._assemble(name, on_meta=False)

    def _assemble(self, name: str, on_meta: bool) -> Tensor:
        state = self._state
        aliases = (other for other in state if state[other] is state[name])
        if (target := next((n for n in (name, *aliases) if n in self._recipes), None)) is None:
            raise self._incomplete(name, f"lacks {name}")
        first, converter, sources = self._recipes[target]
        if converter is None:
            return self._read(sources[0][0], on_meta)
        converter = copy.deepcopy(converter)
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, partial(self._read, key, on_meta))
        try:
            made = converter.convert(first, model=self.skeleton, config=self.config)[target]
        except (RuntimeError, ValueError, KeyError) as error:
            raise self._incomplete(name, f"has parts of {name} that do not fit together") from error
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor

    def _incomplete(self, name: str, fault: str) -> UserError:
        wanted = {name: self._state[name].detach()}
        stored = conversions.revert_weight_conversion(self.skeleton, wanted)
        missing = [key for key in stored if key not in self._weights.stored]
        if 0 < len(missing) < len(stored):
            fault = f"lacks {missing[0]}"
        return UserError(
            f"model.pretrained: {self.name} {fault}, so it does not fit its config.json"
        )

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        return dict(self.skeleton.state_dict(keep_vars=True))

    @cached_property
    def _recipes(self) -> dict[str, _Recipe]:
        """By the model's names. Hubs keep experts apart and under older names, for one."""
        rules = get_model_conversion_mapping(self.skeleton)
        renamings = [rule for rule in rules if isinstance(rule, conversions.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, conversions.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        recipes: dict[str, _Recipe] = {}
        for key in sorted(self._weights.stored, key=conversions.dot_natural_key):
            prefix = self.skeleton.base_model_prefix
            name, pattern = conversions.rename_source_key(
                key, renamings, converters, prefix, self._state
            )
            if name not in self._state:
                name, pattern = key, None
            if name in self._state:
                recipe = recipes.setdefault(name, _Recipe(name, by_pattern.get(pattern), []))
                recipe.sources.append((key, pattern))
                # A converter that splits a tensor is filed under its first result.
                first, *others = recipe.converter.target_patterns if recipe.converter else [""]
                recipes |= {name.replace(first, other): recipe for other in others}
        return recipes

    def _read(self, key: str, on_meta: bool) -> Tensor:
        if on_meta:
            return torch.empty(self._weights.stored[key].shape, device="meta")
        return self._weights.read(key)

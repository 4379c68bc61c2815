"""A model that is in memory already, as a `ModelSource`."""

import copy
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.arguments import PathName
from moe_train.config.fields import Precision
from moe_train.data.tokenizer import keep_own_start
from moe_train.errors import UserError
from moe_train.loading.opening import open_source
from moe_train.loading.source import ModelSource
from moe_train.loading.views import AllModalities, AsHeld
from moe_train.models.architectures import architecture_of
from moe_train.models.finetune.token_rows import TOKENS, is_rows
from moe_train.models.held_weights import decode_weights, encodings, supplied
from moe_train.models.initial_weights import plain_name
from moe_train.models.isolation import text_model_in
from moe_train.records import DTYPES, LazyTensor
from moe_train_kernels.formats import Encoding

AnyModel = PathName | nn.Module


class LoadRecord(NamedTuple):
    """What `load_model` knows of a model that it has returned."""

    source: ModelSource
    precision: Precision  # in which our functions run it
    is_merged: bool
    tokenizer: PreTrainedTokenizerBase | UserError  # as it was then, or why there was none


LOAD_RECORDS: WeakKeyDictionary[nn.Module, LoadRecord] = WeakKeyDictionary()


class LoadedSource(ModelSource):
    """A user's transformers model, with the values that its weights have now."""

    def __init__(
        self,
        model: PreTrainedModel,
        record: LoadRecord | None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.model = model
        self.record = record
        self._tokenizer = tokenizer
        self.name = record.source.name if record else type(model).__name__
        self.config = model.config
        self.trusted = model.is_remote_code()  # that code is running already
        if record:
            self.checkpoint = record.source.checkpoint
        if record and not record.is_merged:
            self.added = record.source.added
            self.lora = record.source.lora
            self.is_taken_for_dense = record.source.is_taken_for_dense

    @cached_property
    def state_dict(self) -> Mapping[str, Tensor]:
        return self.model.state_dict()

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {plain_name(name): tensor for name, tensor in self.state_dict.items()}

    @cached_property
    def _encodings(self) -> dict[str, Encoding]:
        return {plain_name(name): encoding for name, encoding in encodings(self.model).items()}

    @cached_property
    def _supplied(self) -> set[str]:
        return set(map(plain_name, supplied(self.model)))

    def tensor(self, name: str) -> Tensor | LazyTensor:
        if name not in self._supplied:
            return self._tensors[name]
        return self._as_loaded.stored(name)

    @cached_property
    def _as_loaded(self) -> AsHeld:
        """The source of its offloaded weights, which are frozen."""
        assert self.record is not None  # only `load_model` offloads
        return AsHeld(AllModalities(self.record.source), self.model, torch.device("cpu"))

    def encoding(self, name: str) -> Encoding | None:
        return self._encodings.get(name)

    def stored_dtype(self, name: str) -> torch.dtype:
        encoding = self.encoding(name)
        return DTYPES[encoding.format.rounding] if encoding else self._tensors[name].dtype

    def dtype(self) -> Precision:
        """Return bf16 if that holds all of the model exactly, and else fp32."""
        unseen = self._encodings.keys() | self._supplied  # their tensors do not have their values
        if self.added or any(self.stored_dtype(name) != torch.bfloat16 for name in unseen):
            return "fp32"
        tensors = (tensor for tensor in self._tensors.values() if tensor.is_floating_point())
        is_exact = all(tensor.bfloat16().to(tensor).equal(tensor) for tensor in tensors)
        return "bf16" if is_exact else "fp32"

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is not None:
            tokenizer = copy.deepcopy(self._tokenizer)
            if self.checkpoint is None and not architecture_of(self.config).is_ours:
                keep_own_start(tokenizer)
            return tokenizer
        if self.record is None:
            raise UserError(f"this {self.name} is not from load_model, so give its tokenizer=")
        if isinstance(self.record.tokenizer, UserError):
            raise self.record.tokenizer
        return copy.deepcopy(self.record.tokenizer)

    def generation(self) -> dict[str, Any]:
        return dict(self.model.generation_config.to_diff_dict())

    def identity(self) -> str:
        raise UserError(f"this {self.name} may change at any time; save it, and give its folder")

    def check(self) -> None:
        """Refuse a model with tensors that its config has no place for, or without some."""
        needed = self.outline.state_dict().keys() | self.added
        differing = needed ^ self._tensors.keys()
        if self.trained_tokens():  # a tied output matrix lists the embedding's rows a second time
            differing = {name for name in differing if not (is_rows(name) or name.endswith(TOKENS))}
        if strays := sorted(differing):
            raise UserError(
                f"this {type(self.model).__name__} differs from what its config describes, in "
                f"{strays[0]} for one, so a copy would not be the same model; give its folder"
            )


class PeftModelSource(LoadedSource):
    """A model that peft has wrapped. Its tensors are those of a merged copy."""

    def __init__(
        self, wrapper: Any, record: LoadRecord | None, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        if wrapper.active_peft_config.is_prompt_learning:
            raise UserError("peft's prompt tuning is not supported; give a model with LoRA")
        super().__init__(wrapper.get_base_model(), record, tokenizer)
        self._wrapper = wrapper
        self._encodings = {}
        self._supplied = set()

    @cached_property
    def state_dict(self) -> Mapping[str, Tensor]:
        if self._wrapper.get_model_status().enabled is not True:
            raise UserError("peft's adapters are disabled; enable them, or give the base model")
        twin = copy.deepcopy(self._wrapper)
        decode_weights(twin)
        return twin.float().merge_and_unload().state_dict()


def open_model(
    model: AnyModel, revision: str | None = None, tokenizer: PreTrainedTokenizerBase | None = None
) -> ModelSource:
    """Return the source of a stored model, as `open_source` does, or of a loaded one."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise UserError(f"tokenizer= is for a loaded model, and {model} brings its own")
        return open_source(model, revision)
    if revision is not None:
        raise UserError("revision= is for a hub id, and this model is loaded already")
    # peft, DDP or torch.compile may have wrapped it.
    inner = text_model_in(model) if isinstance(model, nn.Module) else None
    if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
        raise UserError(f"this {type(model).__name__} is no transformers or peft causal LM")
    record = LOAD_RECORDS.get(inner)
    if record is None and (reason := architecture_of(inner.config).not_causal()):
        raise UserError(f"{reason}; give its run, or what load_model returned for that")
    for module in model.modules():
        if hasattr(type(module), "active_peft_config"):
            return PeftModelSource(module, record, tokenizer)
    return LoadedSource(inner, record, tokenizer)

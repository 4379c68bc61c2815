"""Views of a source: merged, as a model holds it, with a larger vocabulary, or with all parts."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.config.lora import LoraConfig
from moe_train.config.schema import Config
from moe_train.data.tokenizer import vocabulary_size
from moe_train.errors import UserError
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.tensor_rows import in_dtype, mean_row, read_rows, with_new_rows
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.finetune.lora import Adapter
from moe_train.models.finetune.token_rows import row_names
from moe_train.models.held_weights import encodings
from moe_train.models.hf.sizes import grow_vocabulary
from moe_train.models.hf.wrappers import TEXT_ONLY, is_text_only
from moe_train.models.initial_weights import plain_name
from moe_train.models.moe.selected import selected_names
from moe_train.records import DTYPES, LazyTensor
from moe_train_kernels.encoder import quantize
from moe_train_kernels.formats import Encoding


class Merged(SourceView):
    """A source whose adapters, token rows and selected experts are part of its weights.

    A weight that this changes is in fp32, so nothing is rounded away. The others stay as stored.
    """

    def __init__(
        self, base: ModelSource, keep_adapters: bool = False, keep_rows_of: Collection[str] = ()
    ) -> None:
        """Merge everything, but for what is to be kept.

        Args:
            keep_adapters: leave the adapters apart, and so their weights as they are.
            keep_rows_of: the matrices whose token rows are left apart.
        """
        super().__init__(base)
        self._adapters_to_merge = {} if keep_adapters else base.adapters
        kept = {name for matrix in keep_rows_of for name in row_names(matrix)}
        if keep_adapters:
            kept.update(name for each in base.adapters.values() for name in (each.a, each.b))
        else:
            self.lora = LoraConfig()
        self.added = base.added & kept
        self._merged = base.added - kept

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if name in self._adapters_to_merge:
            return self._with_adapter(name, self._adapters_to_merge[name])
        if self._has_selected_experts(name):
            return self._with_selected_experts(name)
        if self._has_token_rows(name):
            rows, tokens = map(self.base.read, row_names(name))
            return self.base.read(name).index_add(0, tokens.long(), rows)
        return self.base.tensor(name)

    def encoding(self, name: str) -> Encoding | None:
        return None if self._is_changed(name) else self.base.encoding(name)

    def leaves_alone(self, name: str) -> bool:
        return not self._is_changed(name)

    def stored_dtype(self, name: str) -> torch.dtype:
        return torch.float32 if self._is_changed(name) else self.base.stored_dtype(name)

    def _is_changed(self, name: str) -> bool:
        has_rows = self._has_selected_experts(name) or self._has_token_rows(name)
        return has_rows or name in self._adapters_to_merge

    def _has_selected_experts(self, name: str) -> bool:
        return selected_names(name)[0] in self._merged

    def _has_token_rows(self, name: str) -> bool:
        return row_names(name)[0] in self._merged

    def _with_adapter(self, name: str, adapter: Adapter) -> Tensor | LazyTensor:
        a, b = self.base.read(adapter.a), self.base.read(adapter.b)
        if not adapter.experts:
            return self.base.read(name) + adapter.change(a, b)
        stack = self.base.decoded(name)

        def read(experts: slice) -> Tensor:
            return read_rows(stack, experts).float() + adapter.change(a[experts], b[experts])

        return LazyTensor(tuple(stack.shape), read)

    def _with_selected_experts(self, name: str) -> LazyTensor:
        rows, numbers = map(self.base.read, selected_names(name))
        trained = dict(zip(numbers.long().tolist(), rows, strict=True))
        stack = self.base.decoded(name)

        def read(experts: slice) -> Tensor:
            weights = read_rows(stack, experts).to(torch.float32, copy=True)
            for place, number in enumerate(range(stack.shape[0])[experts]):
                if number in trained:
                    weights[place] = trained[number]
            return weights

        return LazyTensor(tuple(stack.shape), read)


class AsHeld(SourceView):
    """A source's weights as a model holds them: encoded as stored, decoded, or quantised."""

    def __init__(self, base: ModelSource, model: nn.Module, device: torch.device) -> None:
        """Note the model's encodings. Any quantising is done on the device."""
        super().__init__(base)
        self._encodings = {plain_name(name): own for name, own in encodings(model).items()}
        self._device = device

    def encoding(self, name: str) -> Encoding | None:
        return self._encodings.get(name)

    def leaves_alone(self, name: str) -> bool:
        return self.encoding(name) == self.base.encoding(name)

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        stored = self.base.tensor(name)
        if stored is None or self.leaves_alone(name):
            return stored
        weight = self.base.decoded(name)
        encoding = self.encoding(name)
        if encoding is None:
            return weight

        def read(rows: slice) -> Tensor:
            return quantize(read_rows(weight, rows).to(self._device), encoding.format).rows

        return LazyTensor(encoding.held_shape(weight.shape), read)


class Reconfigured(SourceView):
    """A source's weights under another config, which may give some tensors more rows.

    A new token's row starts as the mean row, which keeps its logit amid the others'. Any other new
    row starts at zero.
    """

    def __init__(self, base: ModelSource, config: PreTrainedConfig) -> None:
        super().__init__(base)
        self.config = config

    @cached_property
    def _lengths(self) -> dict[str, int]:
        """The new number of rows of each tensor that has grown, by name."""
        before = own_tensors(self.base.outline)
        return {
            name: len(tensor)
            for name, tensor in own_tensors(self.outline).items()
            if name in before and tensor.shape[:1] > before[name].shape[:1]
        }

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        tensor = self.base.tensor(name)
        if tensor is None or name not in self._lengths:
            return tensor
        known = self.base.decoded(name)
        if self.base.encoding(name):
            known = in_dtype(known, self.stored_dtype(name))
        return with_new_rows(known, self._lengths[name], self._new_row(known))

    def encoding(self, name: str) -> Encoding | None:
        encoding = self.base.encoding(name)
        return encoding if encoding and name not in self._lengths else None

    def leaves_alone(self, name: str) -> bool:
        return name not in self._lengths

    def stored_dtype(self, name: str) -> torch.dtype:
        encoding = self.base.encoding(name)
        return DTYPES[encoding.format.rounding] if encoding else self.base.stored_dtype(name)

    def _new_row(self, tensor: Tensor | LazyTensor) -> Tensor:
        [first_row] = read_rows(tensor, slice(1))
        if not architecture_of(self.config).learns_new_tokens:
            return torch.zeros_like(first_row)
        if not first_row.is_floating_point():  # such as a table of each token's experts
            return first_row
        return mean_row(tensor).to(first_row.dtype)


def with_vocabulary_of(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> ModelSource:
    """Return the source with a row for each of a tokenizer's tokens."""
    return with_vocabulary_size(source, vocabulary_size(tokenizer))


def with_vocabulary_size(source: ModelSource, size: int) -> ModelSource:
    """Return the source with at least that many rows in its embedding and output matrix."""
    if size <= source.config.get_text_config().vocab_size:
        return source
    config = copy.deepcopy(source.config)
    grow_vocabulary(config, size)
    return Reconfigured(source, config)


def extension_view(config: Config) -> Any:
    """Return the `SourceView` class in which a run's extension wraps its model, if there is one.

    The class takes the source and the config, and so does its static method `check_base`.
    """
    extension = config.extension
    return extension.load("source") if extension and extension.source else None


class AllModalities(SourceView):
    """A multimodal model with the parts that text does not pass through, which no run trains."""

    @cached_property
    def config(self) -> PreTrainedConfig:
        if not is_text_only(self.base.config) or self._never_had_others:
            return self.base.config
        config = copy.deepcopy(self.base.config)
        setattr(config, TEXT_ONLY, False)
        return config

    @property
    def _never_had_others(self) -> bool:
        """Whether the text model was trained from scratch, as a run or its export then says."""
        if self.checkpoint:
            return bool(self.checkpoint.config().model.architecture)
        return bool(self.files and self.files.stated_settings().get(TEXT_ONLY))

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if name not in self._other_names:
            return self.base.tensor(name)
        if not self._conversions.keys_of(name):
            raise UserError(f"the model needs {name}, which the pretrained one lacked")
        return self._conversions.assemble(name, self._weights.read)

    def encoding(self, name: str) -> Encoding | None:
        return None if name in self._other_names else self.base.encoding(name)

    def leaves_alone(self, name: str) -> bool:
        return name not in self._other_names

    def stored_dtype(self, name: str) -> torch.dtype:
        is_other = name in self._other_names
        return DTYPES[self.dtype()] if is_other else self.base.stored_dtype(name)

    @cached_property
    def _other_names(self) -> set[str]:
        return own_tensors(self.outline).keys() - self.base.outline.state_dict().keys()

    @cached_property
    def _weights(self) -> WeightFiles:
        if self.files:
            return self.files.weights
        if self.original is None:
            raise UserError(f"{self.name} has kept only the text model of its pretrained one")
        return self.original.weights

    @cached_property
    def _conversions(self) -> Conversions:
        return Conversions(self.skeleton(), self._weights.stored)

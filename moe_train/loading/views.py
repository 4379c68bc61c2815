"""Views of a source: with its additions merged, with a larger vocabulary, or with all its parts."""

import copy
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.config.lora import LoraConfig
from moe_train.config.schema import Config
from moe_train.data.tokenizer import vocabulary_size
from moe_train.errors import UserError
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.tensor_rows import mean_row, read_rows, with_new_rows
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.finetune.lora import Adapter
from moe_train.models.finetune.token_rows import row_names
from moe_train.models.hf.sizes import grow_vocabulary
from moe_train.models.hf.wrappers import TEXT_ONLY, is_text_only
from moe_train.models.moe.selected import selected_names
from moe_train.records import DTYPES, LazyTensor
from moe_train_kernels.quantization import FORMATS, expand, full_shape


class Merged(SourceView):
    """A source whose adapters, token rows and selected experts are part of its weights.

    A weight that this changes is in fp32, and none is quantised, so nothing is rounded away.
    """

    def __init__(
        self, base: ModelSource, keep_adapters: bool = False, keep_rows_of: Collection[str] = ()
    ) -> None:
        """Merge everything, but for what is to be kept.

        Args:
            keep_adapters: leave the adapters apart, and so any quantised weights as they are.
            keep_rows_of: the matrices whose token rows are left apart.
        """
        super().__init__(base)
        self._adapters_to_merge = {} if keep_adapters else base.adapters
        kept = {name for matrix in keep_rows_of for name in row_names(matrix)}
        if keep_adapters:
            kept.update(name for each in base.adapters.values() for name in (each.a, each.b))
        else:
            self.lora = LoraConfig()
            self.quantize = None
        self.added = base.added & kept
        self._merged = base.added - kept

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if name in self._adapters_to_merge:
            return self._with_adapter(name, self._adapters_to_merge[name])
        if self._has_selected_experts(name):
            rows, numbers = map(self.base.read, selected_names(name))
            return self.base.read(name).index_copy(0, numbers.long(), rows)
        if self._has_token_rows(name):
            rows, tokens = map(self.base.read, row_names(name))
            return self.base.read(name).index_add(0, tokens.long(), rows)
        return self.base.read(name) if self._is_expanded(name) else self.base.tensor(name)

    def stored_dtype(self, name: str) -> torch.dtype:
        is_changed = (
            name in self._adapters_to_merge
            or self._has_selected_experts(name)
            or self._has_token_rows(name)
            or self._is_expanded(name)
        )
        return torch.float32 if is_changed else self.base.stored_dtype(name)

    def _has_selected_experts(self, name: str) -> bool:
        return selected_names(name)[0] in self._merged

    def _has_token_rows(self, name: str) -> bool:
        return row_names(name)[0] in self._merged

    def _is_expanded(self, name: str) -> bool:
        if self.quantize or not self.base.quantize:
            return False
        return self.base.stored_dtype(name) == FORMATS[self.base.quantize]

    def _with_adapter(self, name: str, adapter: Adapter) -> Tensor | LazyTensor:
        a, b = self.base.read(adapter.a), self.base.read(adapter.b)
        if not adapter.experts:
            return self.base.read(name) + adapter.change(a, b)
        stack = self.base.stored(name)

        def read(experts: slice) -> Tensor:
            weights = expand(read_rows(stack, experts), torch.float32)
            return weights + adapter.change(a[experts], b[experts])

        return LazyTensor(full_shape(stack.shape, self.base.stored_dtype(name)), read)


class Reconfigured(SourceView):
    """A source's weights under another config, which may give some tensors more rows.

    A new token's row starts as the mean row, which keeps its logit amid the others'. Any other new
    row starts at zero.
    """

    def __init__(self, base: ModelSource, config: PreTrainedConfig) -> None:
        super().__init__(base)
        self.config = config

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in own_tensors(self.outline).items()}

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        tensor = self.base.tensor(name)
        if tensor is None or not (shape := self._shapes.get(name)) or shape[0] <= tensor.shape[0]:
            return tensor
        return with_new_rows(tensor, shape[0], self._new_row(tensor))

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
        if not is_text_only(self.base.config):
            return self.base.config
        config = copy.deepcopy(self.base.config)
        setattr(config, TEXT_ONLY, False)
        return config

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if name not in self._other_names:
            return self.base.tensor(name)
        if not self._conversions.keys_of(name):
            raise UserError(f"the model needs {name}, which the pretrained one lacked")
        return self._conversions.assemble(name, self._weights.read)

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
        if not (self.checkpoint and (original := RunSource(self.checkpoint).original)):
            raise UserError(f"{self.name} has kept only the text model of its pretrained one")
        return original.weights

    @cached_property
    def _conversions(self) -> Conversions:
        return Conversions(self.skeleton(), self._weights.stored)

"""`ModelSource`: a stored model of any kind, as all that fills, trains or exports one sees it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import Precision
from moe_train.config.lora import LoraConfig
from moe_train.loading.tensor_rows import decoded_lazily, read_whole
from moe_train.models.builder import empty_model, own_tensors
from moe_train.models.finetune.lora import Adapter, find_adapters
from moe_train.models.finetune.token_rows import TOKENS
from moe_train.models.hf.layer import adopt_layers
from moe_train.records import DTYPES, LazyTensor
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Scattered

if TYPE_CHECKING:
    from moe_train.loading.original import Original
    from moe_train.loading.transformers_source import TransformersSource

_FROM_THE_OUTLINE = "outline", "adapters"


class ModelSource(ABC):
    """A model's config, tokenizer, tensors and identity. Each is read when it is first needed.

    Its tensors are those of the plain model, which the config describes, and the `added` ones:
    adapters' factors, token rows and selected experts. They have the names that they have in a
    model, whatever the files call them.
    """

    name: str  # a path or a hub id
    revision: str | None = None  # of a hub model: its commit
    trusted: bool = False  # whether code that comes with it may run
    checkpoint: Checkpoint | None = None  # if it comes from a run
    files: "TransformersSource | None" = None  # if it comes from a transformers model
    added: frozenset[str] = frozenset()
    lora: LoraConfig = LoraConfig()  # describes its adapters
    is_taken_for_dense: bool = False  # its adapters are on MoE blocks as on any other modules

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The plain model's config, which must not be changed. A subclass sets or computes it."""
        raise NotImplementedError

    @abstractmethod
    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        """Return a tensor as it is stored, or None for one that a new run draws from its seed.

        For a weight that has an `encoding`, that is its held rows.
        """

    def encoding(self, name: str) -> Encoding | None:
        """Return how a weight is quantised, or None if it is plain floating-point numbers."""
        return None

    def mapped(self, name: str) -> Tensor | Scattered | None:
        """Return a weight as views of its files, or None if they do not have it as it is used.

        No weight is read for this. A tensor is just what `tensor` gives.
        """
        return None

    def origin_of(self, name: str) -> "TransformersSource | None":
        """Return the pretrained model whose own files give this very tensor, if any does."""
        return None

    @property
    def is_quantized(self) -> bool:
        """Whether any of its weights has an encoding."""
        return any(map(self.encoding, own_tensors(self.outline)))

    @abstractmethod
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @abstractmethod
    def identity(self) -> str:
        """Return a digest that changes whenever its weights might."""

    def deferred_identity(self) -> Callable[[], str]:
        """Return what gives its identity, once. It does the slow part, and survives a deletion."""
        return self.identity

    def stated_settings(self) -> dict[str, Any]:
        """Return the settings in its files that decide, with the weights, what it computes."""
        return {}

    def generation(self) -> dict[str, Any]:
        """Return the settings of its generation config."""
        return {}

    def dtype(self) -> Precision:
        """Return the dtype that the model is known by, as `model.dtype` has it."""
        return "fp32"

    def stored_dtype(self, name: str) -> torch.dtype:
        """Return the floating-point dtype in which to hold a frozen matrix, unless encoded."""
        return DTYPES[self.dtype()]

    def has_tokenizer(self) -> bool:
        return True

    def check(self) -> None:  # noqa: B027
        """Fetch the weights, and make sure that they are all there, with the right shapes."""

    def with_heads(self) -> "ModelSource":
        """Return the same model with any MTP heads that its run has trained."""
        return self

    @cached_property
    def original(self) -> "Original | None":
        """What a run has kept of its pretrained model's files, if it keeps that one's class."""
        return None

    def keep_original(self, folder: Path) -> None:  # noqa: B027
        """Make that folder, if an export will need anything of a pretrained model's files."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the empty model, whose hooks cannot be pickled. It is built again."""
        return {key: value for key, value in vars(self).items() if key not in _FROM_THE_OUTLINE}

    def build(self, config: PreTrainedConfig) -> PreTrainedModel:
        """Return an empty model of that config in evaluation mode, under this source's trust."""
        model = empty_model(copy.deepcopy(config), trusted=self.trusted)
        model.generation_config.update(**self.generation())
        return model.eval()

    def skeleton(self) -> PreTrainedModel:
        """Return a new plain model, whose parameters have shapes but no memory."""
        return self.build(self.config)

    @cached_property
    def outline(self) -> PreTrainedModel:
        """A skeleton with its experts adopted. It is shared, and is only to be looked at."""
        model = self.skeleton()
        if not self.is_taken_for_dense:
            adopt_layers(model)
        return model

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """Its adapters, by the names of their weights."""
        return find_adapters(self.outline, self.lora, self.added) if self.lora.rank else {}

    def trained_tokens(self) -> list[int]:
        """Return the tokens that have rows of their own beside a frozen matrix."""
        name = next((name for name in self.added if name.endswith(f".{TOKENS}")), None)
        return self.read(name).long().tolist() if name else []

    def stored(self, name: str) -> Tensor | LazyTensor:
        """Return a tensor as it is stored, where none can be left to a seed."""
        tensor = self.tensor(name)
        if tensor is None:
            raise KeyError(f"{name} is new to {self.name}, and only a run can give it a value")
        return tensor

    def decoded(self, name: str) -> Tensor | LazyTensor:
        """Return a tensor as it is stored, or in fp32 and the model's shape if that is encoded."""
        encoding = self.encoding(name)
        return decoded_lazily(self.stored(name), encoding) if encoding else self.stored(name)

    def read(self, name: str) -> Tensor:
        """Return a whole tensor in fp32, decoded if it is quantised. Integers stay as they are."""
        tensor = read_whole(self.decoded(name))
        return tensor.float() if tensor.is_floating_point() else tensor


class SourceView(ModelSource):
    """Another source as it is. A subclass changes some of it, and still copies no weight."""

    def __init__(self, base: ModelSource) -> None:
        self.base = base
        self.name = base.name
        self.revision = base.revision
        self.trusted = base.trusted
        self.checkpoint = base.checkpoint
        self.files = base.files
        self.added = base.added
        self.lora = base.lora
        self.is_taken_for_dense = base.is_taken_for_dense

    @cached_property
    def config(self) -> PreTrainedConfig:
        return self.base.config

    @cached_property
    def outline(self) -> PreTrainedModel:
        return self.base.outline if self.config is self.base.config else super().outline

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        return self.base.tensor(name)

    def encoding(self, name: str) -> Encoding | None:
        return self.base.encoding(name)

    def leaves_alone(self, name: str) -> bool:
        """Return whether a tensor is the base's own, which may then be taken from its files."""
        return False

    def mapped(self, name: str) -> Tensor | Scattered | None:
        return self.base.mapped(name) if self.leaves_alone(name) else None

    def origin_of(self, name: str) -> "TransformersSource | None":
        return self.base.origin_of(name) if self.leaves_alone(name) else None

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.base.stored_dtype(name)

    def dtype(self) -> Precision:
        return self.base.dtype()

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.base.tokenizer()

    def has_tokenizer(self) -> bool:
        return self.base.has_tokenizer()

    def generation(self) -> dict[str, Any]:
        return self.base.generation()

    def identity(self) -> str:
        return self.base.identity()

    def deferred_identity(self) -> Callable[[], str]:
        return self.base.deferred_identity()

    def stated_settings(self) -> dict[str, Any]:
        return self.base.stated_settings()

    def check(self) -> None:
        self.base.check()

    @cached_property
    def original(self) -> "Original | None":
        return self.base.original

    def keep_original(self, folder: Path) -> None:
        self.base.keep_original(folder)

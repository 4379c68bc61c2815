"""A model from scratch as a `ModelSource`. All of its tensors follow from the run's seed."""

import copy
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from moe_train.errors import UserError
from moe_train.loading.source import ModelSource
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors, without_memory
from moe_train.models.components import dissect
from moe_train.models.hf.layer import observe_layers
from moe_train.models.hf.parts import expert_tables
from moe_train.models.mtp.heads import add_heads, head_counts
from moe_train.seeds import derive_seed


class Untrained(ModelSource):
    """Leaves the matrices to `initialize`, with which each rank draws only its own part.

    The rest of a transformers model starts as its family has it: a norm's weight may be 1 or 0,
    and a linear attention's decay rates have a distribution of their own. Those tensors are
    small, so every rank draws them all.
    """

    name = "the new model"

    def __init__(self, config: PreTrainedConfig, seed: int, trusted: bool = False) -> None:
        self.config = config
        self.trusted = trusted
        self._seed = derive_seed(seed, "family")

    def tensor(self, name: str) -> Tensor | None:
        return self._family_values.get(name)

    @cached_property
    def _family_values(self) -> dict[str, Tensor]:
        architecture = architecture_of(copy.deepcopy(self.config))
        if architecture.is_ours:
            return {}
        with without_memory(_is_large), torch.no_grad():
            torch.default_generator.manual_seed(self._seed)
            model = architecture.build(self.trusted)
            if head_counts(self.config).total:
                # transformers' own start for them would not be that of the family's blocks.
                add_heads(model).apply(model.get_decoder()._init_weights)
            for layer in observe_layers(model):
                for table in expert_tables(layer.gate).values():
                    _fill_table(table, layer.config.experts)
        components = dissect(model).components
        return {
            name: tensor.detach()
            for name, tensor in own_tensors(model).items()
            if not (tensor.is_meta or _is_routed_matrix(name, tensor, components.get(name)))
        }

    def tokenizer(self) -> PreTrainedTokenizerBase:
        raise UserError("a model from scratch takes its tokenizer from its data")

    def identity(self) -> str:
        return self.name


def _is_large(module: nn.Module, parameter: nn.Parameter) -> bool:
    """Return whether it is the matrix of a linear map or an embedding, or a stack of matrices."""
    if isinstance(module, nn.Linear | nn.Embedding):
        return parameter.ndim == 2
    return parameter.ndim == 3 and min(parameter.shape) > 1


def _is_routed_matrix(name: str, tensor: Tensor, component: str | None) -> bool:
    return component in ("router", "experts") and tensor.ndim > 1 and not name.endswith("bias")


def _fill_table(table: Tensor, experts: int) -> None:
    """Give each token of a hash router its own experts. transformers leaves them all at 0."""
    tokens, top_k = table.shape
    table.copy_(torch.rand(tokens, experts).topk(top_k).indices)

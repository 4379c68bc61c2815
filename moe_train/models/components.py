"""Sorts parameters into components by the module that owns them, never by their names."""

from typing import NamedTuple, get_args

from torch import nn
from transformers import PreTrainedModel
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3MLP, Qwen3RMSNorm

from moe_train.config.fields import Component
from moe_train.models.moe_layer import Experts, MoELayer, SwiGLU, moe_layers
from moe_train.models.path_layer import PathLayer, StandardPath
from moe_train.models.routed_lm import RoutedForCausalLM
from moe_train.routing.paths import PathRouter
from moe_train.routing.router import Router

COMPONENTS: tuple[Component, ...] = get_args(Component)

_OWNERS: dict[type[nn.Module], Component] = {
    nn.Embedding: "embedding",
    Qwen3Attention: "attention",
    Router: "router",
    Experts: "experts",
    StandardPath: "mlp",
    SwiGLU: "experts",
    Qwen3MLP: "mlp",
    Qwen3RMSNorm: "norm",
}


class Anatomy(NamedTuple):
    """What a step needs to know of a model's parts."""

    layers: list[MoELayer]  # the M routed layers
    experts: int  # in each of them
    components: dict[str, Component]  # by parameter name
    stacks: dict[str, int]  # each stacked expert weight's name, and its place in `layers`

    @property
    def path_routers(self) -> list[PathRouter]:
        return [layer.path_router for layer in self.layers if isinstance(layer, PathLayer)]


class ParameterCounts(NamedTuple):
    total: int
    active: int  # in one token's forward pass, with the whole embedding


def dissect(model: PreTrainedModel) -> Anatomy:
    layers = moe_layers(model)
    places = {p: place for place, layer in enumerate(layers) for p in layer.experts.parameters()}
    stacks = {name: places[p] for name, p in model.named_parameters() if p in places}
    return Anatomy(layers, layers[0].config.experts if layers else 0, _components(model), stacks)


def _components(model: PreTrainedModel) -> dict[str, Component]:
    """The innermost module of a known kind decides. A tied output matrix is `embedding`."""
    owners: dict[str, Component] = {}
    for name, module in model.named_modules():
        own = next((c for kind, c in _OWNERS.items() if isinstance(module, kind)), None)
        if module is model.get_output_embeddings():
            own = "output"
        owners[name] = own or owners.get(name.rpartition(".")[0], "other")
    return {name: owners[name.rpartition(".")[0]] for name, _ in model.named_parameters()}


def count_parameters(model: RoutedForCausalLM) -> ParameterCounts:
    """Call it before an engine has sharded the model."""
    total = sum(parameter.numel() for parameter in model.parameters())
    return ParameterCounts(total, total - sum(map(_idle_parameters, moe_layers(model))))


def _idle_parameters(layer: MoELayer) -> int:
    """For the mean token. A weight counts once for each pass, so this can be negative."""
    moe, cost = layer.config, 1.0
    if isinstance(layer, PathLayer):
        paths, costs = layer.paths, layer.path_router.costs
        cost = costs[paths.choices.index(paths.force)] if paths.force else paths.budget
    parts = (part for part in layer.children() if isinstance(part, Experts | SwiGLU))
    held = sum(parameter.numel() for part in parts for parameter in part.parameters())
    return held - round(cost * 3 * layer.hidden_size * moe.active_size)


def flops_per_token(model: RoutedForCausalLM, seq_len: int) -> int:
    """Of the matrix products, forward and backward. Call it before the model is sharded."""
    config = model.config
    vectors = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 1)
    looked_up = 0 if config.tie_word_embeddings else model.model.embed_tokens.weight.numel()
    # Attention has two products with each earlier token, which is half the row on average.
    attention = config.num_hidden_layers * config.num_attention_heads * config.head_dim * seq_len
    return int(6 * (count_parameters(model).active - vectors - looked_up + attention))

"""Sorts parameters into components by the module that owns them, never by their names."""

from typing import NamedTuple, get_args

from torch import nn
from transformers import PreTrainedModel

from moe_train.config.fields import Component
from moe_train.models.hf.layer import attach_layers
from moe_train.models.moe.path_layer import PathLayer, StandardPath
from moe_train.models.moe.routed_layer import RoutedLayer, moe_layers
from moe_train.routing.connections import Connector
from moe_train.routing.paths import PathRouter
from moe_train.routing.router import Router

COMPONENTS: tuple[Component, ...] = get_args(Component)


class Anatomy(NamedTuple):
    """What a step needs to know of a model's parts."""

    layers: list[RoutedLayer]  # the M routed layers
    experts: int  # in each of them
    components: dict[str, Component]  # by parameter name
    stacks: dict[str, int]  # each stacked expert weight's name, and its place in `layers`
    blocks: dict[str, int]  # by parameter name, for those inside a block

    @property
    def path_routers(self) -> list[PathRouter]:
        return [layer.path_router for layer in self.layers if isinstance(layer, PathLayer)]


def dissect(model: PreTrainedModel) -> Anatomy:
    attach_layers(model)
    layers = moe_layers(model)
    places = {p: n for n, layer in enumerate(layers) for p in layer.stack.parameters(recurse=False)}
    stacks = {name: places[p] for name, p in model.named_parameters() if p in places}
    inside = {p: n for n, block in enumerate(blocks_of(model)) for p in block.parameters()}
    blocks = {name: inside[p] for name, p in model.named_parameters() if p in inside}
    experts = layers[0].config.experts if layers else 0
    return Anatomy(layers, experts, _components(model, layers), stacks, blocks)


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    """The transformer blocks: the outermost of the lists that has one for each layer."""
    count = model.config.get_text_config().num_hidden_layers
    return next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)


def _components(model: PreTrainedModel, layers: list[RoutedLayer]) -> dict[str, Component]:
    """The innermost module of a known kind decides. A tied output matrix is `embedding`."""
    known: dict[nn.Module, Component] = {
        m: "router" for layer in layers for m in layer.router_modules
    }
    known |= {layer.stack: "experts" for layer in layers}
    loose = (m for block in blocks_of(model) for m in block.children() if isinstance(m, nn.Linear))
    known |= {module: "mlp" for module in loose if module not in known}  # as OPT has its MLPs
    known[model.get_output_embeddings()] = "output"
    owners: dict[str, Component] = {}
    for name, module in model.named_modules():
        outer = owners.get(name.rpartition(".")[0], "other")
        owners[name] = outer if outer == "router" else known.get(module) or _kind(module, outer)
    return {name: owners[name.rpartition(".")[0]] for name, _ in model.named_parameters()}


def _kind(module: nn.Module, outer: Component) -> Component:
    """transformers' families share no base classes, but they do share how they name classes."""
    kind = type(module).__name__
    kinds: dict[Component, object] = {
        "router": isinstance(module, Router | Connector),
        "embedding": isinstance(module, nn.Embedding),
        "norm": "Norm" in kind,
        "experts": isinstance(module, RoutedLayer)
        or (isinstance(getattr(module, "routing", None), RoutedLayer) and "Layer" not in kind),
        "attention": kind.endswith("Attention"),
        "mlp": isinstance(module, StandardPath) or (outer != "experts" and kind.endswith("MLP")),
    }
    return next((component for component, fits in kinds.items() if fits), outer)

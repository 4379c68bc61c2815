"""Sorts parameters into components by the module that owns them, never by their names."""

import re
from typing import NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.config.fields import Component
from moe_train.models.moe.path_layer import StandardPath
from moe_train.models.moe.routed_layer import RoutedLayer, numbered_layers
from moe_train.models.mtp.heads import head_layers
from moe_train.routing.connections import Connector
from moe_train.routing.router import Router

COMPONENTS: tuple[Component, ...] = get_args(Component)
HIDDEN = "attention", "mlp", "experts"  # those whose matrices work on the hidden states


class Anatomy(NamedTuple):
    """What a step needs to know of a model's parts."""

    layers: list[RoutedLayer]  # the M routed layers
    numbers: list[int]  # by which metrics name them
    experts: int  # in the largest of them
    components: dict[str, Component]  # by parameter name
    stacks: dict[
        str, int
    ]  # each stacked expert weight's or adapter's name, and its place in `layers`
    blocks: dict[str, int]  # by parameter name, for those inside a block
    adapters: dict[str, int]  # as `stacks`, for the adapters that peft has put around them
    selected: dict[str, int]  # and for the experts that are trained apart from them


def dissect(model: nn.Module) -> Anatomy:
    """transformers' MoE blocks count as routed only once they are observed."""
    numbered = numbered_layers(model)
    layers = list(numbered.values())
    places = {p: n for n, layer in enumerate(layers) for p in layer.stack.stacks().values()}
    stacks = {name: places[p] for name, p in model.named_parameters() if p in places}
    inside = {p: n for n, block in enumerate(all_blocks(model)) for p in block.parameters()}
    blocks = {name: inside[p] for name, p in model.named_parameters() if p in inside}
    experts = max((layer.config.experts for layer in layers), default=0)
    components, adapters = _components(model, layers), _peft_adapters(model, stacks)
    apart = (layer.stack.selected_experts for layer in layers)
    places = {p: n for n, own in enumerate(apart) if own for p in own.parameters()}
    selected = {name: places[p] for name, p in model.named_parameters() if p in places}
    return Anatomy(layers, list(numbered), experts, components, stacks, blocks, adapters, selected)


def working_dtype(model: nn.Module) -> torch.dtype:
    """That of the weights that learn, or else the widest. Frozen ones may be narrower."""
    learning = (parameter for parameter in model.parameters() if parameter.requires_grad)
    first = next(learning, None)
    return (max(model.parameters(), key=Tensor.element_size) if first is None else first).dtype


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """The text model's blocks: the outermost list with one for each layer, or else the fullest."""
    if isinstance(model, PreTrainedModel):  # a vision tower may have just as many
        kind = type(model.config.get_text_config())
        parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
        model = next((part for part in parts if type(part.config) is kind), model)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if isinstance(model, PreTrainedModel):
        count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        if fitting := [own for own in lists if len(own) == count]:
            return fitting[0]
    lists += [nn.ModuleList(own) for own in model.modules() if isinstance(own, nn.Sequential)]
    return max(lists, key=lambda own: len([*own.parameters()]), default=nn.ModuleList())


def all_blocks(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks, and then any MTP heads."""
    return [*blocks_of(model), *head_layers(model)]


def _peft_adapters(model: nn.Module, stacks: dict[str, int]) -> dict[str, int]:
    """Each wraps the stacks' module once more, as its `base_layer`."""
    places = {name.replace(".base_layer", "").rpartition(".")[0]: n for name, n in stacks.items()}
    found = (re.match(r"(.+?)(\.base_layer)*\.lora_[AB]\.", n) for n, _ in model.named_parameters())
    return {match.string: places[match[1]] for match in found if match and match[1] in places}


def _components(model: nn.Module, layers: list[RoutedLayer]) -> dict[str, Component]:
    """The innermost module of a known kind decides. A tied output matrix is `embedding`."""
    routers = (module for layer in layers for module in layer.router_modules)
    known: dict[nn.Module, Component] = dict.fromkeys(routers, "router")
    known |= {layer.stack.holder: "experts" for layer in layers}
    if isinstance(model, PreTrainedModel):
        loose = (m for block in blocks_of(model) for m in block.children())
        known |= {m: "mlp" for m in loose if isinstance(m, nn.Linear) and m not in known}  # OPT's
        loose = (m for head in head_layers(model) for m in head.children())
        known |= {m: "attention" for m in loose if isinstance(m, nn.Linear)}  # which mix two tokens
        known[model.get_output_embeddings()] = "output"
    else:  # the last linear map with an output for each row of an embedding
        sizes = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
        heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features in sizes]
        known |= dict.fromkeys(heads[-1:], "output")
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

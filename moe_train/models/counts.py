"""A model's parameters and FLOPs. Count them before an engine has sharded it."""

import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.models.architectures import architecture_of
from moe_train.models.components import COMPONENTS, Anatomy, dissect
from moe_train.models.held_weights import gathered_shape, weight_shapes
from moe_train.models.hf.sizes import first_size
from moe_train.models.moe.path_layer import PathLayer
from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.models.moe.selected import is_selected
from moe_train.models.mtp.heads import head_layers
from moe_train.models.transformer.routed_lm import PaddedHead


class ParameterCounts(NamedTuple):
    total: int
    active: int  # in one token's forward pass, with the whole embedding


def count_parameters(model: PreTrainedModel) -> ParameterCounts:
    sizes = _sizes(model)
    total = sum(sizes[p] for name, p in model.named_parameters() if not is_selected(name))
    return ParameterCounts(total, total - sum(map(_idle_parameters, dissect(model).layers)))


def count_trainable(model: PreTrainedModel) -> dict[str, int]:
    """By component, for those that have any."""
    anatomy, counts = dissect(model), Counter[str]()
    sizes = _sizes(model)
    for name, parameter in model.named_parameters():
        counts[anatomy.components[name]] += sizes[parameter] * parameter.requires_grad
    return {component: counts[component] for component in COMPONENTS if counts[component]}


def flops_per_token(model: PreTrainedModel, seq_len: int) -> int:
    """Of the matrix multiplications that a training step needs.

    A weight takes two in the forward pass, two for its input's gradient unless its block lies
    below all that is trained, and two for its own gradient if it is trained.
    """
    config, anatomy = model.config.get_text_config(), dissect(model)
    blocks = config.num_hidden_layers + len(head_layers(model))
    uses = _uses(model, anatomy)
    flops = 0.0
    lowest = _lowest_trained(model, anatomy, blocks)
    sizes = _sizes(model)
    for name, parameter in model.named_parameters():
        passes = 1 if anatomy.blocks.get(name, blocks) < lowest else 2
        matmuls = passes * (not is_selected(name)) + parameter.requires_grad
        flops += 2 * uses[parameter] * (matmuls * sizes[parameter])
    heads = first_size(config, "num_attention_heads", otherwise=1)
    queries = heads * first_size(config, "head_dim", otherwise=config.hidden_size // heads)
    # Attention has two products with each earlier token, which is half the row on average.
    flops += (6 * blocks - 4 * min(lowest, blocks)) * queries * seq_len
    return round(flops + 6 * architecture_of(model.config).extra_multiplications(model))


def size_of(module: nn.Module) -> int:
    return sum(_sizes(module).values())


def _sizes(module: nn.Module) -> dict[Tensor, int]:
    """Return how many weights each parameter stands for."""
    return {parameter: math.prod(shape) for parameter, shape in weight_shapes(module).items()}


def _lowest_trained(model: PreTrainedModel, anatomy: Anatomy, blocks: int) -> int:
    """The block in which the backward pass ends. The last norm and the output count as two more."""
    above = {"norm": blocks, "output": blocks + 1}
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    places = (anatomy.blocks.get(name, above.get(anatomy.components[name], 0)) for name in trained)
    return min(places, default=blocks + 1)


def _uses(model: PreTrainedModel, anatomy: Anatomy) -> dict[Tensor, float]:
    """How often the mean token is multiplied by each of a parameter's elements."""
    uses: dict[Tensor, float] = {}
    places = anatomy.stacks | anatomy.selected
    for name, parameter in model.named_parameters():
        moe = anatomy.layers[places[name]].config if name in places else None
        uses[parameter] = moe.top_k / moe.experts if moe else len(gathered_shape(parameter)) != 1
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
    uses |= {table: 0 for table in tables if table is not model.get_output_embeddings().weight}
    if isinstance(head := model.get_output_embeddings(), PaddedHead):  # padding is no needed work
        uses[head.weight] = head.config.vocab_size / head.out_features
    uses[head.weight] *= 1 + len(head_layers(model))
    for layer in anatomy.layers:
        if isinstance(layer, PathLayer):  # the cost includes the standard path's work
            cost = _mean_cost(layer)
            parts = (layer.experts, cost), (layer.shared_experts, cost), (layer.standard, 0)
            uses |= {p: uses[p] * n for part, n in parts if part for p in part.parameters()}
    return uses


def _mean_cost(layer: PathLayer) -> float:
    paths, costs = layer.paths, layer.path_router.costs
    return costs[paths.choices.index(paths.force)] if paths.force else paths.budget


def _idle_parameters(layer: RoutedLayer) -> int:
    """For the mean token. A weight counts once for each pass, so this can be negative."""
    moe = layer.config
    apart = size_of(selected) if (selected := layer.stack.selected_experts) else 0
    idle = (size_of(layer.stack.holder) - apart) // moe.experts * (moe.experts - moe.top_k)
    if not isinstance(layer, PathLayer):
        return idle
    standard = size_of(layer.standard) if layer.standard else 0
    return (
        idle + standard + round((1 - _mean_cost(layer)) * 3 * layer.hidden_size * moe.active_size)
    )

"""A model's parameters and FLOPs. Count them before an engine has sharded it."""

from collections import Counter
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from moe_train.models.architectures import architecture_of
from moe_train.models.components import COMPONENTS, dissect
from moe_train.models.hf.sizes import first_size
from moe_train.models.moe.path_layer import PathLayer
from moe_train.models.moe.routed_layer import RoutedLayer


class ParameterCounts(NamedTuple):
    total: int
    active: int  # in one token's forward pass, with the whole embedding


def count_parameters(model: PreTrainedModel) -> ParameterCounts:
    total = size_of(model)
    return ParameterCounts(total, total - sum(map(_idle_parameters, dissect(model).layers)))


def count_trainable(model: PreTrainedModel) -> dict[str, int]:
    """By component, for those that have any."""
    anatomy, counts = dissect(model), Counter[str]()
    for name, parameter in model.named_parameters():
        size = parameter.numel() * parameter.requires_grad
        if name in anatomy.stacks:
            trained = anatomy.layers[anatomy.stacks[name]].stack.trained
            size = size if trained is None else size // len(trained) * int(trained.sum())
        counts[anatomy.components[name]] += size
    return {component: counts[component] for component in COMPONENTS if counts[component]}


def flops_per_token(model: PreTrainedModel, seq_len: int) -> int:
    """Of the matrix multiplications, forward and backward, as if every weight were trained."""
    config, output = model.config.get_text_config(), model.get_output_embeddings().weight
    vectors = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 1)
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
    looked_up = sum(table.numel() for table in tables if table is not output)
    heads = first_size(config, "num_attention_heads", otherwise=1)
    queries = heads * first_size(config, "head_dim", otherwise=config.hidden_size // heads)
    # Attention has two products with each earlier token, which is half the row on average.
    attention = config.num_hidden_layers * queries * seq_len
    products = count_parameters(model).active - vectors - looked_up + attention
    return int(6 * (products + architecture_of(model.config).extra_multiplications(model)))


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _idle_parameters(layer: RoutedLayer) -> int:
    """For the mean token. A weight counts once for each pass, so this can be negative."""
    moe = layer.config
    idle = size_of(layer.stack.holder) // moe.experts * (moe.experts - moe.top_k)
    if not isinstance(layer, PathLayer):
        return idle
    paths, costs = layer.paths, layer.path_router.costs
    cost = costs[paths.choices.index(paths.force)] if paths.force else paths.budget
    standard = size_of(layer.standard) if layer.standard else 0
    return idle + standard + round((1 - cost) * 3 * layer.hidden_size * moe.active_size)

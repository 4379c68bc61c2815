"""Decides which of an empty model's weights are trained."""

import math
from collections.abc import Iterable

from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.config.training import TrainConfig
from moe_train.errors import UserError
from moe_train.models.components import Anatomy, dissect
from moe_train.models.moe.experts import is_adapter_tensor
from moe_train.models.moe.routed_layer import numbered_layers
from moe_train.models.moe.selected import SELECTED, SelectedExperts, is_selected
from moe_train.models.mtp.heads import HEADS, new_head_parameters


def choose_trained(model: PreTrainedModel, config: Config) -> None:
    """Set any selected experts apart, and freeze all of the model that is not trained."""
    train = config.train
    if train.trains_some_experts:
        set_experts_apart(model, train)
    anatomy = dissect(model)
    _check_components(anatomy, config)
    of_new_heads = new_head_parameters(model)
    for name, parameter in model.named_parameters():
        is_added = is_adapter_tensor(name) or is_selected(name) or parameter in of_new_heads
        if not (is_added or train.trains_in_full(anatomy.components[name])):
            parameter.requires_grad_(False)
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):  # it only picks tokens, so it has no gradient
            module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze or train.only_experts leaves nothing to train")


def set_experts_apart(model: PreTrainedModel, train: TrainConfig) -> None:
    """Give each layer a `SelectedExperts` for those of its experts that are trained."""
    anatomy = dissect(model)
    key = "train.selected_experts" if train.only_experts is None else "train.only_experts"
    layers = numbered_layers(model, outside=[HEADS])
    if not layers:
        raise UserError(f"{key} needs a model with experts")
    for block, numbers in _trained_experts(layers, anatomy.experts, train).items():
        if block not in layers:
            raise UserError(f"{key} names layer {block}; the routed ones are {list(layers)}")
        if max(numbers) >= anatomy.experts:
            raise UserError(
                f"{key} names expert {max(numbers)}; choose from 0 to {anatomy.experts - 1}"
            )
        experts = layers[block].stack
        if not experts.is_called:
            raise UserError(
                f"{key} cannot apply to {type(model).__name__}, whose experts "
                f"{experts.why_unspread}"
            )
        selected = SelectedExperts(
            experts.stacks(),
            sorted(set(numbers)),
            experts.is_transposed,
            decays=train.only_experts is None,
        )
        experts.holder.add_module(SELECTED, selected)


def _trained_experts(
    blocks: Iterable[int], experts: int, train: TrainConfig
) -> dict[int, list[int]]:
    """Return the experts' numbers, by block."""
    given = train.only_experts or train.selected_experts
    if given is None:  # a plan comes before the selection, and counts the most that it could take
        given = list(range(math.ceil((train.select_experts or 1) * experts)))
    return given if isinstance(given, dict) else dict.fromkeys(blocks, given)


def _check_components(anatomy: Anatomy, config: Config) -> None:
    present = list(dict.fromkeys(anatomy.components.values()))
    named = {
        "train.freeze": config.train.freeze,
        "train.unfreeze": config.train.unfreeze,
        "optim.lr_scale": list(config.optim.lr_scale),
    }
    for key, components in named.items():
        if absent := [component for component in components if component not in present]:
            raise UserError(f"{key} has {absent[0]}, but the model has only {', '.join(present)}")

"""Decides which of an empty model's weights are trained."""

import math
from collections.abc import Container

import torch
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.config.training import TrainConfig
from moe_train.errors import UserError
from moe_train.models.components import Anatomy, dissect
from moe_train.models.finetune.lora import add_adapters
from moe_train.models.moe.experts import is_factor
from moe_train.models.moe.selected import SELECTED, SelectedExperts, is_selected


def choose_trained(
    model: PreTrainedModel, config: Config, stored: Container[str] | None = None
) -> None:
    """A run that goes on from a checkpoint gives the keys of its `stored` tensors."""
    train = config.train
    if train.lora.rank:
        add_adapters(model, train.lora, stored)
    if train.selects_experts:
        _set_apart(dissect(model), train)
    anatomy = dissect(model)
    present = list(dict.fromkeys(anatomy.components.values()))
    named = {
        "train.freeze": train.freeze,
        "train.unfreeze": train.unfreeze,
        "optim.lr_scale": list(config.optim.lr_scale),
    }
    for key, components in named.items():
        if absent := [component for component in components if component not in present]:
            raise UserError(f"{key} has {absent[0]}, but the model has only {', '.join(present)}")
    chosen = _mark_experts(anatomy, train.only_experts) if train.only_experts is not None else set()
    for name, parameter in model.named_parameters():
        in_full = train.trains_in_full(anatomy.components[name])
        wanted = (
            in_full or is_factor(name) or is_selected(name) or anatomy.stacks.get(name) in chosen
        )
        parameter.requires_grad_(wanted and parameter.requires_grad)  # the model may freeze some
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):  # it only picks tokens, so it has no gradient
            module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze or train.only_experts leaves nothing to train")


def _set_apart(anatomy: Anatomy, train: TrainConfig) -> None:
    """Before the experts are selected, as in a plan, the most that the share could take."""
    most = list(range(math.ceil((train.select_experts or 1) * anatomy.experts)))
    chosen = _by_place(anatomy, train.selected_experts or most, "train.selected_experts")
    for place, numbers in chosen.items():
        stack = anatomy.layers[place].stack
        if reason := stack.why_unspread:
            raise UserError(f"train.select_experts cannot apply to experts that {reason}")
        own = SelectedExperts(stack.stacks(), sorted(set(numbers)), stack.is_transposed)
        stack.holder.add_module(SELECTED, own)


def _mark_experts(anatomy: Anatomy, only: list[int] | dict[int, list[int]]) -> set[int]:
    """Returns the places of the layers that have any."""
    chosen = _by_place(anatomy, only, "train.only_experts")
    for place, numbers in chosen.items():
        marks = torch.isin(torch.arange(anatomy.experts), torch.tensor(numbers))
        anatomy.layers[place].stack.trained = marks
    return set(chosen)


def _by_place(
    anatomy: Anatomy, given: list[int] | dict[int, list[int]], key: str
) -> dict[int, list[int]]:
    places = {block: place for place, block in enumerate(anatomy.numbers)}
    if not places:
        raise UserError(f"{key} needs a model with experts")
    by_block = given if isinstance(given, dict) else dict.fromkeys(places, given)
    for block, numbers in by_block.items():
        if block not in places:
            raise UserError(f"{key} names layer {block}; the routed ones are {list(places)}")
        if max(numbers) >= anatomy.experts:
            raise UserError(
                f"{key} names expert {max(numbers)}; choose from 0 to {anatomy.experts - 1}"
            )
    return {places[block]: numbers for block, numbers in by_block.items()}

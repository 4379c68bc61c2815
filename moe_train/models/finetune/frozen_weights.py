"""Decides which of an empty model's weights are trained."""

import torch
from transformers import PreTrainedModel

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.components import Anatomy, dissect
from moe_train.models.finetune.lora import add_adapters
from moe_train.models.moe.experts import is_factor


def choose_trained(model: PreTrainedModel, config: Config) -> None:
    train = config.train
    if train.lora.rank:
        add_adapters(model, train.lora)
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
        wanted = in_full or is_factor(name) or anatomy.stacks.get(name) in chosen
        parameter.requires_grad_(wanted and parameter.requires_grad)  # the model may freeze some
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):  # it only picks tokens, so it has no gradient
            module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze or train.only_experts leaves nothing to train")


def _mark_experts(anatomy: Anatomy, only: list[int] | dict[int, list[int]]) -> set[int]:
    """Returns the places of the layers that have any."""
    places = {block: place for place, block in enumerate(anatomy.numbers)}
    if not places:
        raise UserError("train.only_experts needs a model with experts")
    by_block = only if isinstance(only, dict) else dict.fromkeys(places, only)
    for block, numbers in by_block.items():
        if block not in places:
            raise UserError(
                f"train.only_experts names layer {block}; the routed ones are {list(places)}"
            )
        if max(numbers) >= anatomy.experts:
            raise UserError(
                f"train.only_experts names expert {max(numbers)}; choose from 0 to "
                f"{anatomy.experts - 1}"
            )
        marks = torch.isin(torch.arange(anatomy.experts), torch.tensor(numbers))
        anatomy.layers[places[block]].stack.trained = marks
    return {places[block] for block in by_block}

"""Finds what an adapter must hold to turn its base model into a checkpoint's."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from moe_train.checkpoint.pretrained import Pretrained
from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import UserError
from moe_train.models.builder import own_tensors
from moe_train.models.finetune.lora import Adapter


class Contents(NamedTuple):
    adapters: dict[str, Adapter]  # by their weights' names
    in_full: list[str]  # the modules that replace the base model's, with any adapters merged


def adapter_contents(checkpoint: Checkpoint, base: Pretrained) -> Contents:
    """peft cannot both adapt a module and replace it, so one that needs both is only replaced."""
    model = checkpoint.skeleton()
    in_full = _changed_modules(checkpoint, model, base)
    adapters = {
        name: adapter
        for name, adapter in checkpoint.adapters().items()
        if not _is_inside(name, in_full)
    }
    if not adapters:
        raise UserError(
            f"every weight that has an adapter also differs from {base.name}, through "
            "train.unfreeze, run.init_from or a change to that model; export all of the model, "
            "with --format hf"
        )
    return Contents(adapters, in_full)


def _changed_modules(checkpoint: Checkpoint, model: PreTrainedModel, base: Pretrained) -> list[str]:
    """By their values: the config does not say what an earlier run, or a bias update, changed."""
    changed = {
        id(tensor)
        for name, tensor in own_tensors(model).items()
        if not torch.equal(checkpoint.unmerged(name), checkpoint.rounded(name, base.tensor(name)))
    }
    state = model.state_dict(keep_vars=True)  # with a tied weight under both of its names
    owners = sorted({name.rpartition(".")[0] for name in state if id(state[name]) in changed})
    return [path for path in owners if not _is_inside(path, owners)]


def _is_inside(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{path}." for path in modules))

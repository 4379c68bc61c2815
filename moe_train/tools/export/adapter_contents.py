"""Finds what an adapter must hold to turn its base model into a checkpoint's."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_train.checkpoint.manifest import model_key
from moe_train.checkpoint.pretrained import Pretrained
from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import UserError
from moe_train.models.builder import own_tensors
from moe_train.models.initial_weights import plain_name

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


class Contents(NamedTuple):
    adapters: dict[str, str]  # each adapted weight's name, and the path of peft's layer around it
    in_full: list[str]  # the modules that replace the base model's, with any adapters merged


def adapter_contents(checkpoint: Checkpoint, base: Pretrained) -> Contents:
    """peft cannot both adapt a module and replace it, so one that needs both is only replaced."""
    model = checkpoint.skeleton()
    in_full = _changed_modules(checkpoint, model, base)
    adapters = {
        name: wrapper
        for name, wrapper in _adapters(checkpoint, model).items()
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
        if not torch.equal(checkpoint.unmerged(name), base.tensor(name).float())
    }
    state = model.state_dict(keep_vars=True)  # with a tied weight under both of its names
    owners = sorted({name.rpartition(".")[0] for name in state if id(state[name]) in changed})
    return [path for path in owners if not _is_inside(path, owners)]


def _is_inside(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{path}." for path in modules))


def _adapters(checkpoint: Checkpoint, model: PreTrainedModel) -> dict[str, str]:
    """A stored adapter's name gives its module, but not which of that module's stacks it is for.

    peft wraps them in their order, each around the last, and their shapes tell which it skipped.
    """
    tensors, wrappers, found = checkpoint.manifest.tensors, defaultdict(list), {}
    stored = (key.removeprefix(model_key("")) for key in tensors if key.startswith(model_key("")))
    for wrapper in sorted((n.removesuffix(_A) for n in stored if n.endswith(_A)), reverse=True):
        wrappers[plain_name(wrapper)].append(wrapper)  # the innermost first
    for path, around in wrappers.items():
        module = model.get_submodule(path)
        weights = module.named_parameters(recurse=False)
        for wrapper in around:
            a, b = (tensors[model_key(wrapper + side)].shape for side in (_A, _B))
            name = next(name for name, weight in weights if _fits(module, weight, b[0], a[1]))
            found[f"{path}.{name}"] = wrapper
    return found


def _fits(module: nn.Module, weight: nn.Parameter, outputs: int, inputs: int) -> bool:
    if weight.ndim != 3:
        return weight is getattr(module, "weight", None)
    transposed = getattr(module, "is_transposed", False)
    return tuple(weight.shape[1:]) == ((inputs, outputs) if transposed else (outputs, inputs))

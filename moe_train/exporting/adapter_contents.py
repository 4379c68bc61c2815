"""Finds what an adapter must hold to turn its base model into a checkpoint's."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from moe_train.checkpoint.manifest import model_key
from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import UserError
from moe_train.loading.transformers_source import Pretrained
from moe_train.models.builder import own_tensors
from moe_train.models.finetune.lora import Adapter
from moe_train.models.finetune.token_rows import row_names, token_matrices
from moe_train.models.moe.experts import is_factor

PREFIX = "base_model.model."


class Contents(NamedTuple):
    adapters: dict[str, Adapter]  # by their weights' names
    in_full: list[str]  # the modules that replace the base model's, with any adapters merged
    token_rows: dict[str, list[int]]  # the tokens whose rows replace the base's, by matrix


def adapter_contents(checkpoint: Checkpoint, base: Pretrained) -> Contents:
    """peft cannot both adapt a module and replace it, so one that needs both is only replaced."""
    model = checkpoint.skeleton()
    misread = (name for name in checkpoint.adapters() if not _is_reloadable(base, name))
    paths = {*_changed_modules(checkpoint, model, base), *(n.rpartition(".")[0] for n in misread)}
    in_full = [path for path in sorted(paths) if not _is_inside(path, list(paths))]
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
    return Contents(adapters, in_full, _token_rows(checkpoint, model, base, in_full))


def key_of(base: Pretrained, name: str) -> str | None:
    """In the adapter's file. peft renames a factor's key as transformers would a weight's."""
    is_renamed = is_factor(name) and get_checkpoint_conversion_mapping(base.config.model_type)
    key = base.conversions.reloadable(name) if is_renamed else name
    return key and PREFIX + key


def _is_reloadable(base: Pretrained, weight: str) -> bool:
    return bool(key_of(base, f"{weight.rpartition('.')[0]}.lora_A.weight"))


def _changed_modules(checkpoint: Checkpoint, model: PreTrainedModel, base: Pretrained) -> set[str]:
    """By their values: the config does not say what an earlier run, or a bias update, changed."""
    matrices, changed = token_matrices(model), set()
    # Quantised anew, as by `run.init_from`, a scale may move in its last place.
    slack = 1e-6 if checkpoint.config().model.quantize else 0
    for name, tensor in own_tensors(model).items():
        stored, published = checkpoint.unmerged(name), base.tensor(name)
        if name in matrices:
            is_same = _suits_trainable_tokens(checkpoint, model, name, stored, published)
        elif published.shape != tensor.shape:
            is_same = False
        else:
            rounded = checkpoint.rounded(name, published)
            is_same = torch.allclose(stored.float(), rounded.float(), rtol=slack, atol=0)
        if not is_same:
            changed.add(id(tensor))
    state = model.state_dict(keep_vars=True)  # with a tied weight under both of its names
    return {name.rpartition(".")[0] for name in state if id(state[name]) in changed}


def _token_rows(
    checkpoint: Checkpoint, model: PreTrainedModel, base: Pretrained, in_full: list[str]
) -> dict[str, list[int]]:
    """Return the rows that were trained, and all new ones, since resizing draws those at random."""
    found = {}
    for name in token_matrices(model):
        rows = (len(each.get_parameter(name)) for each in (base.skeleton, model))
        tokens = _trained_tokens(checkpoint, name).union(range(*rows))
        if tokens and not _is_inside(name, in_full):
            found[name] = sorted(tokens)
    return found


def _suits_trainable_tokens(
    checkpoint: Checkpoint, model: PreTrainedModel, name: str, stored: Tensor, published: Tensor
) -> bool:
    """Return whether the base's embedding or output matrix needs at most those rows replaced."""
    tokens = _trained_tokens(checkpoint, name)
    has_norm = any(model.get_submodule(name.removesuffix(".weight")).children())
    if has_norm and (tokens or len(stored) > len(published)):  # which peft's lookup would skip
        return False
    differs = (stored[: len(published)] != published).any(1)
    return tokens.issuperset(differs.nonzero()[:, 0].tolist())


def _trained_tokens(checkpoint: Checkpoint, matrix: str) -> set[int]:
    _, name = row_names(matrix)
    is_stored = model_key(name) in checkpoint.manifest.tensors
    return set(checkpoint.unmerged(name).long().tolist()) if is_stored else set()


def _is_inside(name: str, modules: list[str]) -> bool:
    return name.startswith(tuple(f"{path}." for path in modules))

"""Finds what an adapter must hold to turn its base model into a run's."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from moe_train.errors import UserError
from moe_train.loading.files.model_files import ADAPTER_PREFIX
from moe_train.loading.run_source import RunSource
from moe_train.loading.tensor_rows import common_pieces
from moe_train.loading.transformers_source import TransformersSource
from moe_train.models.builder import own_tensors
from moe_train.models.finetune.lora import Adapter
from moe_train.models.finetune.token_rows import row_names, token_matrices
from moe_train.models.moe.experts import is_adapter_tensor


class AdapterContents(NamedTuple):
    adapters: dict[str, Adapter]  # by their weights' names
    in_full: list[str]  # the modules that replace the base model's, with any adapters merged
    token_rows: dict[str, list[int]]  # the tokens whose rows replace the base's, by matrix


def adapter_contents(run: RunSource, base: TransformersSource) -> AdapterContents:
    """Compare a run with its base model, and return what makes up the difference.

    peft cannot both adapt a module and replace it, so one that needs both is only replaced.
    """
    misnamed = {_module_of(name) for name in run.adapters if not _is_reloadable(base, name)}
    replaced = _changed_modules(run, base) | misnamed
    in_full = [path for path in sorted(replaced) if not _is_inside(path, replaced)]
    adapters = {
        name: adapter for name, adapter in run.adapters.items() if not _is_inside(name, in_full)
    }
    if not adapters:
        raise UserError(
            f"every weight that has an adapter also differs from {base.name}, through "
            "train.unfreeze, run.init_from or a change to that model; export all of the model, "
            "with --format hf"
        )
    return AdapterContents(adapters, in_full, _token_rows(run, base, in_full))


def key_of(base: TransformersSource, name: str) -> str | None:
    """Return a tensor's key in the adapter's file, or None if peft would load it elsewhere.

    peft renames a factor's key as transformers would a weight's.
    """
    is_renamed = is_adapter_tensor(name) and get_checkpoint_conversion_mapping(
        base.config.model_type
    )
    key = base.conversions.reloadable(name) if is_renamed else name
    return key and ADAPTER_PREFIX + key


def _is_reloadable(base: TransformersSource, weight: str) -> bool:
    return bool(key_of(base, f"{_module_of(weight)}.lora_A.weight"))


def _changed_modules(run: RunSource, base: TransformersSource) -> set[str]:
    """Return the modules whose values differ, which no setting tells of a parent run's changes."""
    model = run.outline
    matrices = token_matrices(model)
    has_same_files = run.has_files_of(base)
    changed = set()
    for name, tensor in own_tensors(model).items():
        if has_same_files and run.origin_of(name) and not _trained_tokens(run, name):
            continue
        is_same = _differs_only_in_token_rows if name in matrices else _has_same_values
        if not is_same(run, base, name):
            changed.add(id(tensor))
    state = model.state_dict(keep_vars=True)  # with a tied weight under both of its names
    return {_module_of(name) for name, tensor in state.items() if id(tensor) in changed}


def _has_same_values(run: RunSource, base: TransformersSource, name: str) -> bool:
    stored = run.decoded(name)
    published = base.decoded(name)
    if tuple(published.shape) != tuple(stored.shape):
        return False
    # If a weight has been decoded and quantised anew, a scale may have moved in its last place.
    slack = 1e-6 if run.encoding(name) else 0
    return all(
        torch.allclose(ours, run.rounded(name, theirs), rtol=slack, atol=0)
        for theirs, ours in common_pieces(published, stored)
    )


def _differs_only_in_token_rows(run: RunSource, base: TransformersSource, matrix: str) -> bool:
    """Return whether peft's trainable tokens can make the run's matrix of the base model's."""
    stored = run.decoded(matrix)
    published = base.decoded(matrix)
    tokens = _trained_tokens(run, matrix)
    has_norm = any(run.outline.get_submodule(_module_of(matrix)).children())
    if has_norm and (tokens or stored.shape[0] > published.shape[0]):  # peft's lookup would skip it
        return False
    pieces = common_pieces(published, stored)
    differs = torch.cat([(theirs != ours).any(1) for theirs, ours in pieces])
    return tokens.issuperset(differs.nonzero()[:, 0].tolist())


def _token_rows(
    run: RunSource, base: TransformersSource, in_full: list[str]
) -> dict[str, list[int]]:
    """Return the rows that were trained, and all new ones, since resizing draws those at random."""
    found = {}
    for matrix in token_matrices(run.outline):
        known = len(base.outline.get_parameter(matrix))
        new = range(known, len(run.outline.get_parameter(matrix)))
        tokens = _trained_tokens(run, matrix).union(new)
        if tokens and not _is_inside(matrix, in_full):
            found[matrix] = sorted(tokens)
    return found


def _trained_tokens(run: RunSource, matrix: str) -> set[int]:
    rows, _ = row_names(matrix)
    return set(run.trained_tokens()) if rows in run.added else set()


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_inside(name: str, modules: Iterable[str]) -> bool:
    return name.startswith(tuple(f"{path}." for path in modules))

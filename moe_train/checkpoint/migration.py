"""Brings what earlier releases stored up to date, so that other code sees only today's form.

It runs whenever a checkpoint is opened, and changes no file. Stored settings have their own part,
`config/migration.py`, which needs no torch. `run_corpus.py` finds the tokens of a run whose files
are read differently today.
"""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe_train.checkpoint.manifest import (
    FORMAT_VERSION,
    LINEAGE,
    MANIFEST,
    TOKENIZER,
    DamagedCheckpoint,
    Manifest,
    TensorEntry,
    model_key,
    read_manifest,
)
from moe_train.checkpoint.slices import DerivedEntry
from moe_train.config.migration import migrated_settings
from moe_train.config.run_folder import RunFolder
from moe_train.models.moe.experts import factor_names
from moe_train.models.moe.routed_layer import block_number
from moe_train.models.moe.selected import is_selected, selected_names
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train_kernels.formats import INT8, NF4, Encoding

# By callback, the keys that its state has gained, each with the value that changes nothing.
_NEWER_CALLBACK_KEYS: dict[str, dict[str, Any]] = {
    "evaluation": {"at_start": None},
    "saving": {"best": None, "kept": []},
}
_PEFT_FACTOR = re.compile(
    r"(?P<kind>.+)/(?P<holder>.+?)(?P<wrappers>(\.base_layer)*)\.lora_(?P<side>[AB])\.default\.weight"
)


def open_manifest(folder: Path) -> Manifest:
    """Return a checkpoint's manifest in today's form."""
    manifest = read_manifest(folder)
    try:
        manifest.config = migrated_settings(manifest.config)
        _complete_backbone(manifest.backbone)
        _complete_state(manifest, folder)
        if manifest.format_version == 1:
            _stack_peft_factors(manifest)
        _set_trained_experts_apart(manifest)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        damage = f"{MANIFEST} is not as any release wrote it ({error!r})"
        raise DamagedCheckpoint.at(folder, damage) from error
    manifest.format_version = FORMAT_VERSION
    return manifest


def implied_encoding(shape: tuple[int, ...], dtype: torch.dtype) -> Encoding | None:
    """Return the encoding of a QLoRA run's tensor, which before format 3 only its dtype told."""
    if len(shape) < 2:
        return None
    if dtype == NF4.dtype:
        block_bytes = Encoding(NF4, NF4.group).layout.size
        return Encoding(NF4, shape[-1] // block_bytes * NF4.group)
    if dtype == INT8.dtype:
        return Encoding(INT8, shape[-1] - torch.float32.itemsize)
    return None


def _complete_backbone(backbone: dict[str, Any]) -> None:
    if backbone.get("model_type") == RoutedConfig.model_type:
        backbone.setdefault("vocab_multiple", 1)  # vocabularies were not padded
    if limits := backbone.get("time_step_limit"):  # format 1 wrote Mamba's infinity as null
        infinity = {"__float__": "Infinity"}  # as transformers spells it
        backbone["time_step_limit"] = [infinity if limit is None else limit for limit in limits]


def _complete_state(manifest: Manifest, folder: Path) -> None:
    """Add the keys that the trainer's state has gained."""
    state = manifest.state
    state.setdefault("reading", 1)
    state.setdefault("sources", None)  # only `corpus`, one hash of all the data, was recorded
    if "has_chats" not in state:
        state["has_chats"] = _has_chat_template(manifest, folder)
    if LINEAGE not in state:
        state[LINEAGE] = sorted(_lineage_by_settings(folder.resolve(), manifest, set()))
    callbacks = state.setdefault("callbacks", {})  # which the states that `verify` saves lack
    for name in callbacks.keys() & _NEWER_CALLBACK_KEYS.keys():
        callbacks[name] = _NEWER_CALLBACK_KEYS[name] | callbacks[name]
    if "alarms" in callbacks:
        callbacks["alarms"]["watch"].setdefault("baseline", None)


def _has_chat_template(manifest: Manifest, folder: Path) -> bool:
    """Return the best sign that is left of whether the run trained on conversations."""
    if any("chat_template" in name for name in manifest.files if name.startswith(TOKENIZER)):
        return True
    name = f"{TOKENIZER}/tokenizer_config.json"
    try:
        return bool(json.loads((folder / name).read_bytes()).get("chat_template"))
    except (OSError, ValueError) as error:
        raise DamagedCheckpoint.at(folder, f"cannot read {name} ({error})") from error


def _lineage_by_settings(place: Path, manifest: Manifest | None, seen: set[Path]) -> set[str]:
    """Name the ancestors of a run or a checkpoint by the run folders that its settings lead to."""
    if manifest and LINEAGE in manifest.state:
        return set(manifest.state[LINEAGE])
    run_folder = place.parents[1] if place.parent.name == "checkpoints" else place
    names = {str(run_folder)}
    if manifest is None:
        return names
    run = manifest.config["run"]
    if run.get("dir"):  # where it trained, which it may have left since
        names.add(str(Path(run["dir"]).resolve()))
    seen.add(place)
    parents = [run.get("init_from"), run.get("fork_from"), *manifest.state.get("averaged", ())]
    for parent in {Path(parent).resolve() for parent in parents if parent} - seen:
        names |= _lineage_by_settings(parent, _newest_readable_manifest(parent), seen)
    return names


def _newest_readable_manifest(place: Path) -> Manifest | None:
    for path in RunFolder(place).manifests():
        try:
            return read_manifest(path.parent)
        except DamagedCheckpoint:
            continue  # an ancestor may have been deleted, and is then known by its path alone
    return None


def _stack_peft_factors(manifest: Manifest) -> None:
    """Give the factors of the experts' adapters our names and shapes, and their optimizer state.

    Format 1 has them as peft does, which wraps the experts' module once for each adapted stack.
    """
    lora = manifest.config["train"].get("lora")
    if not lora or not lora["rank"]:
        return
    stacks = _adapted_stacks(manifest, lora["targets"])
    for key in list(manifest.tensors):
        found = _PEFT_FACTOR.fullmatch(key)
        if not found or found["holder"] not in stacks:
            continue
        depth = found["wrappers"].count(".base_layer")
        stack = stacks[found["holder"]][-1 - depth]  # the last stack has the outermost wrapper
        a_name, b_name = factor_names(stack)
        stored = manifest.tensors.pop(key)
        rows, columns = stored.shape
        rank = lora["rank"]
        if found["side"] == "A":
            name, shape, compute = a_name, (rows // rank, rank, columns), _stacked_a
        else:
            name, shape, compute = b_name, (columns // rank, rows, rank), _stacked_b
        derived = DerivedEntry.of(shape, partial(compute, rank=rank), {key: stored})
        manifest.tensors[f"{found['kind']}/{found['holder']}.{name}"] = derived


def _adapted_stacks(manifest: Manifest, targets: list[str] | None) -> dict[str, list[str]]:
    """Return the stacks that have adapters, in the model's order, by the path of their module."""
    stacks = defaultdict(list)
    for name, entry in _weights(manifest).items():
        holder, _, stack = name.rpartition(".")
        component = "mlp" if holder.endswith(".standard") else "experts"
        is_target = not targets or any(
            target == component or f".{name}".endswith(f".{target}") for target in targets
        )
        if len(entry.shape) == 3 and is_target:
            stacks[holder].append(stack)
    return stacks


def _stacked_a(factor: Tensor, rank: int) -> Tensor:
    """Turn [E * r, in] into [E, r, in]."""
    return factor.unflatten(0, (-1, rank))


def _stacked_b(factor: Tensor, rank: int) -> Tensor:
    """Turn [out, r * E] into [E, out, r]."""
    return factor.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()


def _set_trained_experts_apart(manifest: Manifest) -> None:
    """Give the experts of `train.only_experts` their own weights and optimizer state.

    Whole stacks were trained, with the other experts' gradients masked.
    """
    chosen = manifest.config["train"].get("only_experts")
    if chosen is None or any(map(is_selected, manifest.tensors)):
        return
    tensors = manifest.tensors
    optimizer_keys = defaultdict(list)
    for key in tensors:
        if key.startswith("optimizer/"):
            optimizer_keys[key.rpartition("/")[2]].append(key)
    for stack in _expert_stacks(manifest):
        in_layer = chosen.get(str(block_number(stack))) if isinstance(chosen, dict) else chosen
        if not in_layer:
            continue
        numbers = sorted(set(in_layer))
        rows_name, numbers_name = selected_names(stack)
        tensors[model_key(numbers_name)] = DerivedEntry.of(
            (len(numbers),), partial(torch.tensor, numbers), {}
        )
        tensors[model_key(rows_name)] = _rows_of(
            model_key(stack), tensors[model_key(stack)], numbers
        )
        for key in optimizer_keys[stack]:
            tensors[key.replace(stack, rows_name)] = _rows_of(key, tensors.pop(key), numbers)


def _expert_stacks(manifest: Manifest) -> list[str]:
    """Return the names of the weights that have a row for each routed expert of a layer."""
    experts = manifest.config["model"]["moe"]["experts"]
    weights = _weights(manifest)
    stacks = []
    for name, entry in weights.items():
        holder = name.rpartition(".")[0]
        is_in_experts = holder.endswith(".experts") or f"{holder}.down_proj" in weights
        if is_in_experts and entry.shape[:1] == (experts,):
            stacks.append(name)
    return stacks


def _rows_of(key: str, entry: TensorEntry, numbers: list[int]) -> DerivedEntry:
    shape = len(numbers), *entry.shape[1:]
    select = partial(torch.index_select, dim=0, index=torch.tensor(numbers))
    return DerivedEntry.of(shape, select, {key: entry})


def _weights(manifest: Manifest) -> dict[str, TensorEntry]:
    return {
        key.removeprefix("model/"): entry
        for key, entry in manifest.tensors.items()
        if key.startswith("model/")
    }

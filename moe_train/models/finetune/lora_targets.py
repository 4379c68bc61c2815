"""Finds the weights that `train.lora.targets` names, however a recipe spells them."""

from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from moe_train.errors import UserError
from moe_train.models.components import HIDDEN, dissect
from moe_train.models.moe.experts import Experts
from moe_train.models.mtp.heads import is_of_heads, new_head_parameters

ALL_LINEAR = "all-linear"
_GATE = frozenset({"gate"})
_UP = frozenset({"up"})
_WHOLE = _GATE | _UP

# The names of a weight's module, each with the halves of the weight that it stands for.
Names = dict[str, frozenset[str]]


class Target(NamedTuple):
    """A weight that gets an adapter."""

    experts: Experts | None  # that it is a stack of
    left_out: slice | None = None  # the outputs of a gate-and-up stack that no target names


def find_targets(model: PreTrainedModel, targets: list[str] | None) -> dict[str, Target]:
    """Return the weights that the targets reach, by name. None stands for `all-linear`."""
    eligible = adaptable_weights(model)
    if not targets:
        return {name: Target(experts) for name, experts in eligible.items()}
    components = dissect(model).components
    other_names = _other_names(model, eligible)
    found = {}
    unmatched = dict.fromkeys(targets)
    for name, experts in eligible.items():
        usual = {name.removesuffix(".weight"): _WHOLE, components[name]: _WHOLE}
        names = {**other_names[name], ALL_LINEAR: _WHOLE, **usual}
        halves: set[str] = set()
        for target in targets:
            if named := _halves_named(target, names):
                halves |= named
            if named and not is_of_heads(name):  # the model must also load without those
                unmatched.pop(target, None)
        if halves:
            found[name] = Target(experts, _left_out(model, name, experts, halves))
    if unmatched:
        eligible = {name: each for name, each in eligible.items() if not is_of_heads(name)}
        paths = [path for name in eligible for path in (name, *other_names[name])]
        ends = [path.removesuffix(".weight").rpartition(".")[2] for path in paths]
        choices = dict.fromkeys([*(components[name] for name in eligible), *ends, ALL_LINEAR])
        raise UserError(
            f"train.lora.targets has {next(iter(unmatched))}, which matches no weight that LoRA "
            f"can adapt; choose from {', '.join(choices)}. To train the embedding, the output "
            "matrix or the routers, give train.unfreeze=[embedding, output, router] or some of them"
        )
    return found


def adaptable_weights(model: PreTrainedModel) -> dict[str, Experts | None]:
    """Return the weights that can take an adapter, and for a stack the experts that it is of."""
    anatomy = dissect(model)
    eligible = {}
    holders = {module.holder: module for module in model.modules() if isinstance(module, Experts)}
    trained_in_full = new_head_parameters(model)
    for name, parameter in model.named_parameters():
        if parameter in trained_in_full:
            continue
        path = name.rpartition(".")[0]
        module = model.get_submodule(path)
        component = anatomy.components[name]
        is_stack = parameter.ndim == 3 and module in holders
        is_matrix = parameter.ndim == 2 and isinstance(module, nn.Linear | Conv1D)
        # Such as the projections of linear attention, or of a convolution.
        is_other = component == "other" and name in anatomy.blocks and _is_called(model, path)
        if (component in HIDDEN or is_other) and (is_stack or is_matrix):
            eligible[name] = holders.get(module)
    return eligible


def _is_called(model: nn.Module, path: str) -> bool:
    """Return whether a module is called. Mamba hands its later matrices straight to its kernels."""
    parent, _, child = path.rpartition(".")
    return child == "in_proj" or not hasattr(model.get_submodule(parent), "ssm_state_size")


def _halves_named(target: str, names: Names) -> set[str]:
    matching = (halves for name, halves in names.items() if f".{name}".endswith(f".{target}"))
    return set[str]().union(*matching)


def _other_names(model: PreTrainedModel, eligible: dict[str, Experts | None]) -> dict[str, Names]:
    """Return each weight's names in the family's files, and the usual names of a stack's halves."""
    loading_rules = get_model_conversion_mapping(model, add_legacy=False)
    saving_rules = [rule.reverse_transform() for rule in reversed(loading_rules)]
    found = {}
    for name, experts in eligible.items():
        in_files = _names_in_files(name, saving_rules)
        found[name] = dict.fromkeys(in_files, _WHOLE)
        if experts and name.endswith(".gate_up_proj"):
            path = name.rpartition(".")[0]
            found[name] |= {f"{path}.gate_proj": _GATE, f"{path}.up_proj": _UP}
            if len(in_files) == 2:
                found[name] |= {in_files[0]: _GATE, in_files[1]: _UP}
    return found


def _names_in_files(name: str, rules: list[Any]) -> list[str]:
    """Return those of the modules that a weight is saved as, in order, without experts' numbers."""
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    first_key, pattern = loading.apply_converters(name, converters)
    converter = next((rule for rule in converters if pattern in rule.source_patterns), None)
    # A converter that splits a tensor gives only its first part's key.
    parts = converter.target_patterns if converter else [first_key]
    keys = [loading.apply_renamings(first_key.replace(parts[0], part), renamings) for part in parts]
    return list(dict.fromkeys(key.removesuffix(".weight").replace(".*.", ".") for key in keys))


def _left_out(
    model: nn.Module, name: str, experts: Experts | None, halves: set[str]
) -> slice | None:
    if experts is None or halves == _WHOLE:
        return None
    other_half = int(halves == _GATE)
    if not getattr(experts.holder, "is_concatenated", True):
        return slice(other_half, None, 2)
    width = model.get_parameter(name).shape[2 if experts.is_transposed else 1] // 2
    return slice(other_half * width, (other_half + 1) * width)

"""Puts the experts of a user's model on the expert op, without watching its routers."""

from typing import Any

from torch import nn

from moe_train.models.hf import older_blocks, parts
from moe_train.models.hf.experts import TransformersExperts
from moe_train.models.hf.families import OLDER_BLOCKS
from moe_train.models.moe.experts import Experts

_NO_SIZES = 0, 0, 0  # which only experts that make their own stacks read


def fuse_experts(model: nn.Module) -> str | None:
    """Fuse the experts that the op computes exactly. Return why any others are left, if any are."""
    reasons = set()
    in_older_blocks: set[nn.Module] = set()
    for module in list(model.modules()):
        name = type(module).__name__
        if module in in_older_blocks or stack_of(module) is not None:
            continue
        if facts := OLDER_BLOCKS.get(name):
            in_older_blocks.update(module.modules())
            if not facts.scales_inputs:  # which `fuse_older_blocks` needs
                reasons.add(f"{name} is not on transformers' experts interface")
        elif parts.has_interface(module):
            stack = TransformersExperts(module, *_NO_SIZES)
            if reason := stack.why_unfused or _why_unreadable(stack):
                reasons.add(reason)
            else:
                stack.take_over()
        elif name.endswith("Experts") or isinstance(
            getattr(module, "experts", None), nn.ModuleList
        ):
            reasons.add(f"{name} is not on transformers' experts interface")
    return "; ".join(sorted(reasons)) or None


def fuse_older_blocks(model: nn.Module) -> None:
    """Fuse Llama 4's experts.

    This must wait for peft, which would lay its factors out otherwise once the experts declare
    that they are transposed. The adapter would then not fit a model that is not fused.
    """
    for block in list(model.modules()):
        facts = OLDER_BLOCKS.get(type(block).__name__)
        if not (facts and facts.scales_inputs):
            continue
        holder = parts.unwrapped(block.get_submodule(facts.holder))
        if stack_of(holder) is None and hasattr(holder, "down_proj"):  # else it is quantised
            older_blocks.take_over(block, older_blocks.experts_of(block, facts, 0, 0))


def stack_of(holder: nn.Module) -> Experts | None:
    """Return what computes the experts that a module holds, if we do."""
    stack = holder if isinstance(holder, Experts) else getattr(holder, "stack", None)
    return stack if isinstance(stack, Experts) else None


def _why_unreadable(stack: TransformersExperts) -> str | None:
    """Return what keeps the op from taking the module's weights as they are."""
    holder: Any = stack.holder
    names = set(stack.variant.matrices)
    if stack.variant.biased:
        names |= {f"{name}_bias" for name in names}
    weights = stack.stacks().values()
    is_wide = all(weight.is_floating_point() and weight.itemsize > 1 for weight in weights)
    if stack.stacks().keys() != names or not is_wide:
        return "they are quantised by another library"
    if any(type(weight) is not nn.Parameter for weight in weights):
        return "they are already sharded, or quantised by another library"
    return None if hasattr(holder, "config") else "they have a kernel of their own"

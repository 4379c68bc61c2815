"""The experts of transformers' MoE blocks that are not on its experts interface."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import _default_apply_gate

from moe_train.models.held_weights import gathered_shape
from moe_train.models.hf import parts
from moe_train.models.hf.experts import TransformersExperts
from moe_train.models.hf.families import OlderBlock, llama4_routes
from moe_train.models.moe.experts import Experts
from moe_train.patching import attach

# What the interface would declare of Llama 4's experts.
_DECLARED = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "_apply_gate": _default_apply_gate,
}


class UncalledExperts(Experts):
    """The block computes them itself, so they are only counted and measured."""

    is_called = False

    def __init__(self, holder: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__(0, 0, 0)
        self._holder = (holder,)  # in a tuple, or it would become a child of this module
        self._names = names

    @property
    def holder(self) -> nn.Module:
        return self._holder[0]

    @property
    def why_unfused(self) -> str:
        return f"they {self.why_unspread}"

    @property
    def why_unspread(self) -> str:
        return "are not on transformers' experts interface"

    def stacks(self) -> dict[str, Tensor]:
        return {name: self.holder.get_parameter(name) for name in self._names}


def experts_of(block: nn.Module, facts: OlderBlock, count: int, hidden_size: int) -> Experts:
    """Return the experts of such a block. Only Llama 4's can be computed by us."""
    holder = parts.unwrapped(block.get_submodule(facts.holder))
    if not facts.scales_inputs:
        return UncalledExperts(holder, facts.stacks)
    attach(holder, **_DECLARED)
    return TransformersExperts(holder, count, hidden_size, gathered_shape(holder.down_proj)[1])


def take_over(block: nn.Module, stack: Experts) -> None:
    """Have Llama 4's block run each token through its chosen experts only, and through us."""
    if isinstance(stack, TransformersExperts) and not hasattr(stack.holder, "stack"):
        attach(stack.holder, stack=stack, forward=_run_experts)
        attach(block, forward=_route_inputs)


def _run_experts(module: Any, hidden: Tensor, indices: Tensor) -> Any:
    ones = torch.ones_like(indices, dtype=hidden.dtype)
    return module.stack.forward(hidden, indices, ones).to(hidden.dtype)


def _route_inputs(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The router's weight scales an expert's input, so each slot is a token of its own."""
    hidden = hidden.flatten(0, -2)
    logits, indices, weights = llama4_routes(block, block.router(hidden))
    scaled = hidden[:, None] * weights[..., None]
    routed = block.experts(scaled.flatten(0, 1), indices.view(-1, 1))
    return block.shared_expert(hidden) + routed.view_as(scaled).sum(1), logits

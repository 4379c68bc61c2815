"""Makes the expert op an `experts_implementation` of stock transformers."""

import functools
import logging
from typing import Any

from torch import Tensor, nn

from moe_train_kernels.experts import swiglu_experts

logger = logging.getLogger(__name__)


def register() -> None:
    """After this, transformers' MoE models accept `experts_implementation="moe_train"`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("moe_train", _experts_forward)


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    if difference := misfit(experts):
        _warn_once(type(experts).__name__, difference)
        own: Tensor = grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
        return own
    gate_up, down = experts.gate_up_proj, experts.down_proj
    matrices = (gate_up.mT, down.mT) if experts.is_transposed else (gate_up, down)
    output = swiglu_experts(hidden_states, top_k_index, top_k_weights, *matrices)
    return output.to(hidden_states.dtype)


def misfit(experts: nn.Module) -> str | None:
    """How these experts differ from plain SwiGLU, if they do."""
    from transformers.activations import SiLUActivation
    from transformers.integrations.moe import _default_apply_gate

    differences = {
        "no gate": not experts.has_gate,
        "biases": experts.has_bias,
        "interleaved gates": not experts.is_concatenated,
        "a norm": getattr(experts, "has_post_expert_norm", False),
        "a gate of their own": getattr(experts._apply_gate, "__func__", 0)
        is not _default_apply_gate,
        "another activation": not isinstance(
            getattr(experts, "act_fn", 0), SiLUActivation | nn.SiLU
        ),
    }
    return next((name for name, differs in differences.items() if differs), None)


@functools.cache
def _warn_once(name: str, difference: str) -> None:
    logger.warning("%s have %s, so they run on transformers' grouped_mm instead", name, difference)

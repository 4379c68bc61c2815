"""Makes the expert op an `experts_implementation` of stock transformers."""

import functools
import logging
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from moe_train_kernels.experts import swiglu_experts
from moe_train_kernels.recognition import recognise
from moe_train_kernels.variants import Variant

logger = logging.getLogger(__name__)

_recognised: WeakKeyDictionary[nn.Module, Variant | str] = WeakKeyDictionary()


def register() -> None:
    """After this, transformers' MoE models accept `experts_implementation="moe_train"`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("moe_train", _experts_forward)


def _experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    routed = hidden_states, top_k_index, top_k_weights
    if not (numbers := _variant_numbers(experts)):
        own: Tensor = grouped_mm_experts_forward(experts, *routed)
        return own
    variant = Variant.of(numbers)
    first, second = (getattr(experts, name) for name in variant.matrices)
    biases = tuple(getattr(experts, f"{n}_bias") for n in variant.matrices if variant.biased)
    output = swiglu_experts(*routed, first, second, variant=variant, biases=biases or None)
    return output.to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _variant_numbers(experts: nn.Module) -> tuple[float, ...]:
    """Empty if there is no variant. To torch.compile a record would not be a constant."""
    if experts not in _recognised:
        _recognised[experts] = recognise(experts)
    if isinstance(found := _recognised[experts], Variant):
        return tuple(found.numbers())
    _warn_once(type(experts).__name__, found)
    return ()


@functools.cache
def _warn_once(name: str, difference: str) -> None:
    logger.warning("%s have %s, so they run on transformers' grouped_mm instead", name, difference)

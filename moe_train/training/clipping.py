"""Gradient clipping: first each component at its own threshold, then the whole."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from moe_train.records import Shard

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def clip_factors(
    norms: Mapping[str, float], clip: float, component_clip: Mapping[str, float]
) -> dict[str, float]:
    """Return what to multiply each component's gradient by. A threshold of 0 clips nothing."""
    components = [name for name in norms if name != "total"]
    factors = {name: _factor(norms[name], component_clip.get(name, 0)) for name in components}
    total_norm = math.hypot(*(norms[name] * factors[name] for name in components))
    total_factor = _factor(total_norm, clip)
    return {name: factor * total_factor for name, factor in factors.items()}


def scale_gradients(
    gradients: Iterable[Shard], components: Mapping[str, str], factors: Mapping[str, float]
) -> None:
    """Multiply each gradient in place by the factor of its parameter's component."""
    by_factor = defaultdict(list)
    for shard in gradients:
        component = components[shard.name]
        by_factor[factors[component]].append(shard.values)
    for factor, tensors in by_factor.items():
        if factor != 1:
            torch._foreach_mul_(tensors, factor)


def _factor(norm: float, threshold: float) -> float:
    return min(1.0, threshold / (norm + _EPSILON)) if threshold else 1.0

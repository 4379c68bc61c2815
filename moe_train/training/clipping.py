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
    """What to multiply each component's gradient by."""
    norms = {name: norm for name, norm in norms.items() if name != "total"}
    own = {name: _factor(norm, component_clip.get(name, 0)) for name, norm in norms.items()}
    overall = _factor(math.hypot(*(norms[name] * own[name] for name in norms)), clip)
    return {name: factor * overall for name, factor in own.items()}


def scale_gradients(
    gradients: Iterable[Shard], components: Mapping[str, str], factors: Mapping[str, float]
) -> None:
    by_factor = defaultdict(list)
    for shard in gradients:
        by_factor[factors[components[shard.name]]].append(shard.values)
    for factor, tensors in by_factor.items():
        if factor != 1:
            torch._foreach_mul_(tensors, factor)


def _factor(norm: float, threshold: float) -> float:
    return min(1.0, threshold / (norm + _EPSILON)) if threshold else 1.0

"""Gates between N attention heads, H to a layer. Entry [i, j] is from head i into head j."""

import math
from typing import Literal

import torch
from torch import Tensor

from moe_train.config.connections import ConnectionsConfig

Mode = Literal["soft", "hard", "open"]


def layer_gaps(nodes: int, heads: int, device: torch.device) -> Tensor:
    """Return [N, N] how many layers later the receiver is. An edge exists where that is above 0."""
    layers = torch.arange(nodes, device=device) // heads
    return layers - layers[:, None]


def gates_from(
    logits: Tensor, heads: int, mode: Mode, temperature: Tensor | float, cascade: float | None
) -> Tensor:
    """Map logits [R, N, N] to gates. In training the logits come with their noise."""
    exists = layer_gaps(logits.shape[1], heads, logits.device) > 0
    if mode == "open":
        return exists.to(logits.dtype).expand_as(logits)
    opened = (logits > 0).to(logits.dtype) if mode == "hard" else (logits / temperature).sigmoid()
    gates = exists * opened
    if cascade is None:
        return gates
    incoming = gates.sum(1)
    alive = (incoming > 0).to(gates.dtype) if mode == "hard" else (cascade * incoming).sigmoid()
    return gates * alive.where(exists.any(0), 1)[..., None]  # the first layer has no inputs to lose


def mean_jaccard_distance(graphs: Tensor) -> float:
    """Return the mean over the pairs of [R, edges] booleans. Two empty graphs are alike."""
    both = graphs.double() @ graphs.double().T
    either = both.diagonal() + both.diagonal()[:, None] - both
    pairs = len(graphs) * (len(graphs) - 1)
    return ((either - both) / either.clamp_min(1)).sum().item() / max(1, pairs)


def temperature_at(settings: ConnectionsConfig, step: int, steps: int) -> float:
    first, last = settings.temperature
    return last + (first - last) * (1 + math.cos(math.pi * (step - 1) / max(1, steps - 1))) / 2


def sparsity_at(settings: ConnectionsConfig, step: int, steps: int) -> float:
    return settings.sparsity * min(1, step / max(1, settings.sparsity_warmup * steps))

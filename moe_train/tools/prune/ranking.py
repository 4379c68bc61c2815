"""Chooses which of a layer's E experts stay."""

import torch
from torch import Tensor

from moe_train.analysis.survey import LayerSurvey
from moe_train.errors import UserError
from moe_train.seeds import derive_seed

METHODS = "total", "reap", "frequency", "random"


def merits(layer: LayerSurvey, method: str, seed: int, block: int) -> Tensor:
    """Return each expert's merit [E] by one of `METHODS`. One that took no token has none."""
    if method == "random":
        generator = torch.Generator().manual_seed(derive_seed(seed, "prune", block))
        return torch.rand(layer.experts, generator=generator)
    if method == "frequency":
        return layer.by_expert()
    if layer.saliency.isnan().any():
        raise UserError("this family computes its experts itself; use --method frequency")
    if method == "reap":
        return layer.saliency / layer.by_expert().clamp_min(1)
    return layer.saliency


def best(merit: Tensor, count: int, groups: int) -> Tensor:
    """Return the numbers of the `count` best experts in order, as many from each group."""
    by_group = merit.view(groups, -1)
    within_group = by_group.argsort(dim=1, descending=True, stable=True)[:, : count // groups]
    first_of_group = by_group.shape[1] * torch.arange(groups)[:, None]
    return (first_of_group + within_group).flatten().sort().values

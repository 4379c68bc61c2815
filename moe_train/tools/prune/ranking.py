"""Which of a layer's E experts stay."""

import torch
from torch import Tensor

from moe_train.analysis.survey import LayerSurvey
from moe_train.errors import UserError
from moe_train.seeds import derive_seed


def merits(layer: LayerSurvey, method: str, seed: int, block: int) -> Tensor:
    """[E]. An expert that took no token has none."""
    if method == "random":
        generator = torch.Generator().manual_seed(derive_seed(seed, "prune", block))
        return torch.rand(layer.experts, generator=generator)
    if method == "frequency":
        return layer.by_expert()
    if layer.saliency.isnan().any():
        raise UserError("this family computes its experts itself; use --method frequency")
    return layer.saliency / (layer.by_expert().clamp_min(1) if method == "reap" else 1)


def best(merit: Tensor, count: int, groups: int) -> Tensor:
    """[count] numbers in order, as many from each group of consecutive experts."""
    by_group = merit.view(groups, -1)
    ranks = by_group.argsort(dim=1, descending=True, stable=True)[:, : count // groups]
    return (ranks + by_group.shape[1] * torch.arange(groups)[:, None]).flatten().sort().values

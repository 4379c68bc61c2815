"""Moves the state that steers routing without a gradient, once for each applied step."""

import torch

from moe_train.models.components import Anatomy
from moe_train.routing.paths import update_price
from moe_train.routing.usage import Usage
from moe_train.training.losses import Sums


@torch.no_grad()
def update_controllers(anatomy: Anatomy, sums: Sums, bias_rate: float) -> None:
    """`sums` are those of the whole global batch, so every rank makes the same change."""
    device = anatomy.layers[0].routers[0].previous_share.device

    def moved(usage: Usage) -> Usage:
        return Usage(*(field.to(device, non_blocking=True) for field in usage))

    for layer, usages in zip(anatomy.layers, sums.experts, strict=True):
        for router, usage in zip(layer.routers, usages, strict=True):
            router.update(moved(usage), bias_rate)
    if sums.paths:
        update_price(anatomy.path_routers, [moved(usage) for usage in sums.paths])

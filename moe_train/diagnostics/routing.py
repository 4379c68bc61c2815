"""Turns the routers' usage of a global batch into the figures that a step returns."""

import torch
from torch import Tensor

from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.records import PathStats, RoutingStats
from moe_train.routing.paths import PathRouter
from moe_train.routing.usage import Usage


def routing_stats(
    layers: list[RoutedLayer], usages: list[list[Usage]], grad_norms: Tensor
) -> RoutingStats:
    """`usages` are by layer and group, and `grad_norms` is [M, E]."""
    blocks, groups = tuple(layer.block for layer in layers), layers[0].config.groups
    whole = _stats(blocks, usages, grad_norms)
    first = 0
    for number, (name, group) in enumerate(groups.items()):
        own = [layer[number : number + 1] for layer in usages]
        whole.groups[name] = _stats(blocks, own, grad_norms[:, first : first + group.experts])
        first += group.experts
    return whole


def _stats(blocks: tuple[int, ...], usages: list[list[Usage]], grad_norms: Tensor) -> RoutingStats:
    taken = torch.stack([torch.cat([usage.taken for usage in layer]) for layer in usages])
    chosen = torch.tensor([sum(usage.chosen.sum() for usage in layer) for layer in usages])
    entropy = torch.tensor([[usage.mean(usage.entropy) for usage in layer] for layer in usages])
    dropped = (chosen - taken.sum(1)) / chosen.clamp_min(1)
    squares = [torch.cat([usage.mean(usage.squares) for usage in layer]) for layer in usages]
    sizes = torch.stack(squares).mean(1).sqrt()
    return RoutingStats(blocks, taken.long(), entropy.mean(1), dropped, grad_norms, sizes, {})


def path_stats(router: PathRouter, usages: list[Usage]) -> PathStats:
    total = Usage(*(torch.stack(field).sum(0) for field in zip(*usages, strict=True)))
    expected = total.mean(total.probability @ total.probability.new_tensor(router.costs))
    return PathStats(
        shares=dict(zip(router.paths.choices, total.mean(total.chosen).tolist(), strict=True)),
        cost=router.mean_cost(total).item(),
        complexity=expected.item() / max(router.costs),
        confidence=total.mean(total.confidence).item(),
        price=router.price.item(),
    )

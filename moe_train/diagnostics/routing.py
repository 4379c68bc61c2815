"""Turns the routers' usage of a global batch into the statistics that a step returns."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moe_train.models.components import Anatomy
from moe_train.records import PathStats, RoutingStats
from moe_train.routing.usage import Usage


def routing_stats(anatomy: Anatomy, usages: list[list[Usage]], grad_norms: Tensor) -> RoutingStats:
    """Return a step's statistics, from `usages` by layer and group and `grad_norms` [M, E]."""
    blocks = tuple(anatomy.numbers)
    groups = anatomy.layers[0].config.groups
    if any(layer.config.groups != groups for layer in anatomy.layers):
        raise ValueError("the MoE layers of one model must all have the same groups, or none")
    whole = _stats(blocks, usages, grad_norms)
    for number, (name, router, first) in enumerate(anatomy.layers[0].groups if groups else ()):
        in_group = [layer[number : number + 1] for layer in usages]
        whole.groups[name] = _stats(blocks, in_group, grad_norms[:, first : first + router.experts])
    return whole


def _stats(blocks: tuple[int, ...], usages: list[list[Usage]], grad_norms: Tensor) -> RoutingStats:
    by_layer = [torch.cat([usage.taken for usage in layer]) for layer in usages]
    taken = pad_sequence(by_layer, batch_first=True)
    sizes = tuple(map(len, by_layer))
    chosen = torch.tensor([sum(usage.chosen.sum() for usage in layer) for layer in usages])
    entropy = torch.tensor([[usage.mean(usage.entropy) for usage in layer] for layer in usages])
    dropped = (chosen - taken.sum(1)) / chosen.clamp_min(1)
    squares = [torch.cat([usage.mean(usage.squares) for usage in layer]) for layer in usages]
    logits = torch.stack([layer.mean() for layer in squares]).sqrt()
    stats = RoutingStats(blocks, taken.long(), entropy.mean(1), dropped, grad_norms, logits, {})
    return stats._replace(sizes=sizes) if len(set(sizes)) > 1 else stats


def path_stats(anatomy: Anatomy, usages: list[Usage]) -> PathStats:
    router = next(layer.path_router for layer in anatomy.layers if layer.path_router)
    total = Usage(*(torch.stack(field).sum(0) for field in zip(*usages, strict=True)))
    expected = total.mean(total.probability @ total.probability.new_tensor(router.costs))
    return PathStats(
        shares=dict(zip(router.paths.choices, total.mean(total.chosen).tolist(), strict=True)),
        cost=router.mean_cost(total).item(),
        complexity=expected.item() / max(router.costs),
        confidence=total.mean(total.confidence).item(),
        price=router.price.item(),
    )

"""Adds up what a step did over its micro-batches and ranks, in one all-reduce."""

import math
from typing import NamedTuple

import torch

from moe_train.diagnostics.gradients import squared_norms
from moe_train.engines.engine import Engine
from moe_train.models.components import COMPONENTS
from moe_train.records import RoutingStats, Shard
from moe_train.routing.balance import BALANCE_LOSSES
from moe_train.training.losses import Sums


class Measured(NamedTuple):
    loss: float
    aux: dict[str, float]
    tokens: int
    norms: dict[str, float]  # of the components that the model has
    routing: RoutingStats | None

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, [self.loss, *self.aux.values(), *self.norms.values()]))


def measure(
    engine: Engine,
    parts: list[Sums],
    gradients: list[Shard],
    counts: torch.Tensor,
    gradient_scale: float,
) -> Measured:
    """`counts` holds the global batch's scored terms and its tokens."""
    anatomy = engine.anatomy
    owned = [shard for shard in gradients if engine.owns(shard.name)]
    local = [torch.stack(field).detach().double().sum(0) for field in zip(*parts, strict=True)]
    local += squared_norms(owned, anatomy, engine.ranks.device)
    packed = engine.ranks.sum(torch.cat([tensor.flatten() for tensor in local])).cpu()
    pieces = packed.split([tensor.numel() for tensor in local])
    *sums, squares, expert_squares = (p.view_as(t) for p, t in zip(pieces, local, strict=True))
    total = Sums(*sums)

    terms, tokens = counts.tolist()
    loss = total.objective.item() / max(terms, 1)
    all_norms = zip(COMPONENTS, (squares.sqrt() / gradient_scale).tolist(), strict=True)
    present = set(anatomy.components.values())
    norms = {str(name): norm for name, norm in all_norms if name in present}
    if not anatomy.layers:
        return Measured(loss, {}, tokens, norms, None)
    chosen = torch.tensor([tokens * layer.gate.top_k for layer in anatomy.layers])
    routing = RoutingStats(
        layers=tuple(layer.block for layer in anatomy.layers),
        counts=total.counts.long(),
        entropy=total.entropy / max(tokens, 1),
        dropped=(chosen - total.counts.sum(1)) / chosen.clamp_min(1),
        grad_norms=expert_squares.sqrt() / gradient_scale,
    )
    aux = dict(zip(BALANCE_LOSSES, (total.balance / max(tokens, 1)).tolist(), strict=True))
    return Measured(loss, aux, tokens, norms, routing)

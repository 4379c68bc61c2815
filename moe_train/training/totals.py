"""Adds up what a step did over its micro-batches and ranks, in one all-reduce."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.diagnostics.gradients import squared_norms
from moe_train.diagnostics.routing import path_stats, routing_stats
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine
from moe_train.flat_vectors import flattened, unflattened
from moe_train.models.components import COMPONENTS
from moe_train.objectives.objective import Objective, mean_loss
from moe_train.records import Batch, PathStats, RoutingStats, Shard
from moe_train.training.losses import Sums


class Counts(NamedTuple):
    """Known before any forward pass."""

    terms: Tensor  # that the objective scores in the global batch
    tokens: Tensor  # in the global batch
    first_rows: Tensor  # of each of this rank's micro-batches, in the global batch


class Measured(NamedTuple):
    loss: float
    aux: dict[str, float]
    tokens: int
    norms: dict[str, float]  # of the components that are trained
    routing: RoutingStats | None
    paths: PathStats | None
    block_norms: dict[tuple[int | None, str], float]
    sums: Sums  # on the CPU

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, [self.loss, *self.aux.values(), *self.norms.values()]))


def count(objective: Objective, batches: list[Batch], ranks: Ranks) -> Counts:
    sizes = torch.tensor([len(batch.valid) for batch in batches], device=ranks.device)
    terms = torch.stack([objective.count(batch) for batch in batches]).sum(0)
    tokens = torch.stack([batch.valid.sum() for batch in batches]).sum()
    rows = sizes.sum() * (torch.arange(ranks.size, device=ranks.device) == ranks.rank)
    totals = ranks.sum(flattened([tokens, rows, terms]))
    first_rows = totals[1 : 1 + ranks.rank].sum().long() + sizes.cumsum(0) - sizes
    return Counts(totals[1 + ranks.size :].view_as(terms), totals[0].long(), first_rows)


def measure(
    engine: Engine, parts: list[Sums], gradients: list[Shard], counts: Counts, gradient_scale: float
) -> Measured:
    anatomy = engine.anatomy
    owned = [shard for shard in gradients if engine.owns(shard.name)]
    norms_part = squared_norms(owned, anatomy, engine.ranks.device)
    sums_part = torch.stack([flattened(part.tensors()) for part in parts]).sum(0)
    packed = engine.ranks.sum(torch.cat([flattened(norms_part), sums_part])).cpu()
    pieces = unflattened(packed, [*norms_part, *parts[0].tensors()])
    squares, expert_squares = next(pieces), next(pieces)
    sums = parts[0].refilled(pieces)

    tokens = int(counts.tokens)
    aux = {
        name: v.item() / max(tokens, 1) for name, v in (sums.aux | {"total": sums.penalty}).items()
    }
    all_norms = zip(COMPONENTS, (squares.sum(0).sqrt() / gradient_scale).tolist(), strict=True)
    trained = (name for name in anatomy.components if name not in engine.frozen)
    places = dict.fromkeys((anatomy.blocks.get(name), anatomy.components[name]) for name in trained)
    present, by_block = {kind for _, kind in places}, (squares.sqrt() / gradient_scale).tolist()
    expert_norms = expert_squares.sqrt() / gradient_scale
    return Measured(
        loss=mean_loss(sums.objective, counts.terms.cpu()).item(),
        aux=aux,
        tokens=tokens,
        norms={str(name): norm for name, norm in all_norms if name in present},
        routing=routing_stats(anatomy.layers, sums.experts, expert_norms) if sums.experts else None,
        paths=path_stats(anatomy.path_routers[0], sums.paths) if sums.paths else None,
        block_norms={
            (b, kind): by_block[-1 if b is None else b][COMPONENTS.index(kind)]
            for b, kind in places
        },
        sums=sums,
    )

"""Adds up what a step did over its micro-batches and ranks, in one all-reduce."""

import math
from dataclasses import astuple
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.diagnostics.gradients import squared_norms, with_total
from moe_train.diagnostics.routing import path_stats, routing_stats
from moe_train.engines.distributed.exchange import Traffic
from moe_train.engines.engine import Engine
from moe_train.flat_vectors import flattened, unflattened
from moe_train.models.components import COMPONENTS
from moe_train.models.moe.auxiliary import RoutingSums
from moe_train.objectives.objective import Tallies, mean_loss
from moe_train.records import Shard, StepResult


class Sums(NamedTuple):
    """What one micro-batch did. Each tensor adds up over micro-batches and ranks."""

    loss: Tensor
    terms: Tensor  # that the objective scores
    tokens: Tensor
    routing: RoutingSums
    tallies: Tallies  # the objective's


def measure(
    engine: Engine,
    parts: list[Sums],
    gradients: list[Shard],
    gradient_scale: float,
    traffic: Traffic | None = None,
) -> tuple[StepResult, Sums, RoutingSums]:
    """Return a step's result before clipping, all totals on the CPU, and the routers' on device.

    The result is `applied` if all of it is finite. This is a step's one wait for a GPU.
    """
    anatomy = engine.anatomy
    owned = [shard for shard in gradients if engine.owns(shard.name)]
    norms_part = squared_norms(owned, anatomy, engine.ranks.device)
    sums_part = torch.stack([flattened(part) for part in parts]).sum(0)
    sent = torch.tensor(astuple(traffic) if traffic else (), dtype=torch.float64)
    sent = sent.to(engine.ranks.device, non_blocking=True) if traffic else sums_part[:0]
    packed = engine.ranks.sum(torch.cat([flattened(norms_part), sums_part, sent]))
    on_device = unflattened(packed, (norms_part, parts[0], sent))
    moved = on_device if packed.is_cpu else unflattened(packed.cpu(), on_device)
    (squares, expert_squares), sums, sent = moved

    routing = sums.routing
    tokens = int(sums.tokens)
    loss = mean_loss(sums.loss, sums.terms).item()
    totals = routing.aux | {"total": routing.penalty}
    aux = {name: total.item() / max(tokens, 1) for name, total in totals.items()}
    trained = (name for name in anatomy.components if name not in engine.frozen)
    places = dict.fromkeys((anatomy.blocks.get(name), anatomy.components[name]) for name in trained)
    present = {kind for _, kind in places}
    by_block = (squares.sqrt() / gradient_scale).tolist()
    all_norms = zip(COMPONENTS, (squares.sum(0).sqrt() / gradient_scale).tolist(), strict=True)
    norms = {str(name): norm for name, norm in all_norms if name in present}
    expert_norms = expert_squares.sqrt() / gradient_scale
    return (
        StepResult(
            loss=loss,
            aux=aux,
            tokens=tokens,
            lr=math.nan,
            applied=all(map(math.isfinite, [loss, *aux.values(), *norms.values()])),
            grad_norms=with_total(norms),
            clipped_norms={},
            routing=routing_stats(anatomy, routing.experts, expert_norms)
            if routing.experts and tokens
            else None,
            paths=path_stats(anatomy, routing.paths) if routing.paths else None,
            block_norms={
                (b, kind): by_block[-1 if b is None else b][COMPONENTS.index(kind)]
                for b, kind in places
            },
            figures={},
            exchange=_exchange_metrics(Traffic(*sent.tolist()), engine.ranks.size)
            if traffic
            else {},
        ),
        sums,
        on_device[1].routing,
    )


def _exchange_metrics(total: Traffic, ranks: int) -> dict[str, float]:
    return {
        "exchange/bytes_sent": total.bytes_sent / ranks,
        "exchange/imbalance": total.busiest / total.mean if total.mean else 1.0,
    }

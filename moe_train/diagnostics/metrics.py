"""Gives a step's results their metric names."""

import math

import torch
from torch import Tensor

from moe_train.records import PathStats, RoutingStats, StepResult
from moe_train.routing.balance import entropy


def step_metrics(result: StepResult) -> dict[str, float]:
    return {
        "train/loss": result.loss,
        "train/perplexity": perplexity(result.loss),
        "train/lr": result.lr,
        **{f"aux/{name}": value for name, value in result.aux.items()},
        **{f"grad/{name}": norm for name, norm in result.grad_norms.items()},
        **{f"grad_clipped/{name}": norm for name, norm in result.clipped_norms.items()},
        **(routing_metrics(result.routing, result.tokens) if result.routing else {}),
        **(path_metrics(result.paths) if result.paths else {}),
        **result.figures,
        **result.exchange,
    }


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def path_metrics(stats: PathStats) -> dict[str, float]:
    return {
        "paths/cost": stats.cost,
        **{f"paths/share_{name}": share for name, share in stats.shares.items()},
        "paths/complexity": stats.complexity,
        "paths/confidence": stats.confidence,
        "paths/price": stats.price,
    }


def routing_metrics(stats: RoutingStats, tokens: int) -> dict[str, float]:
    """Return the `moe/` metrics. A group is judged by its size, and a layer by its groups."""
    by_group = {name: _by_layer(group, tokens) for name, group in stats.groups.items()}
    by_layer = _by_layer(stats, tokens)
    if by_group:
        for name in ("entropy", "load_entropy", "max_load"):
            by_layer[name] = _combine(name, torch.stack([x[name] for x in by_group.values()]))
    metrics: dict[str, float] = {}
    pools = {"moe": by_layer} | {f"moe/{group}": pool for group, pool in by_group.items()}
    for prefix, by_name in pools.items():
        metrics |= {f"{prefix}/{name}": _combine(name, v).item() for name, v in by_name.items()}
    for name, values in by_layer.items():
        for layer, value in zip(stats.layers, values.tolist(), strict=True):
            metrics[f"moe/layer_{layer}/{name}"] = value
    return metrics


def expert_loads(stats: RoutingStats) -> Tensor:
    """Return each expert's tokens over an even share of its group's, [M, E]."""
    return torch.cat(
        [pool.counts / even_share(pool).clamp_min(1e-9) for pool in pools_of(stats)], 1
    )


def pools_of(stats: RoutingStats) -> list[RoutingStats]:
    return [*stats.groups.values()] or [stats]


def even_share(stats: RoutingStats) -> Tensor:
    """Return the tokens that each expert of a layer would have under even routing, [M, 1]."""
    return (stats.counts.double().sum(1) / stats.experts)[:, None]


def _by_layer(stats: RoutingStats, tokens: int) -> dict[str, Tensor]:
    counts = stats.counts.double()
    experts = stats.experts
    share = counts / counts.sum(1, keepdim=True).clamp_min(1)
    most = counts.new_tensor([math.log(n) or math.inf for n in experts])  # one has entropy 0
    return {
        "entropy": stats.entropy / most,
        "load_entropy": entropy(share) / most,
        "max_load": share.amax(1) * experts,
        "dead_experts": experts - (counts > 0).sum(1),
        "dropped": stats.dropped,
        "logit_size": stats.logit_size,
        "experts_per_token": counts.sum(1) / max(tokens, 1),
    }


def _combine(name: str, values: Tensor) -> Tensor:
    """Reduce a metric over the first dimension, in the way that suits it."""
    if name in ("max_load", "logit_size"):
        return values.amax(0)
    return values.sum(0) if name == "dead_experts" else values.double().mean(0)

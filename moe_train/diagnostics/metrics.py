"""Gives a step's results their metric names."""

import math

from moe_train.records import RoutingStats, StepResult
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
    }


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def routing_metrics(stats: RoutingStats, tokens: int) -> dict[str, float]:
    counts = stats.counts.double()
    experts = counts.shape[1]
    share = counts / counts.sum(1, keepdim=True).clamp_min(1)
    most = math.log(experts) or math.inf  # one expert has entropy 0
    by_layer = {
        "entropy": stats.entropy / most,
        "load_entropy": entropy(share) / most,
        "max_load": share.amax(1) * experts,
        "dead_experts": (counts == 0).sum(1),
        "dropped": stats.dropped,
        "experts_per_token": counts.sum(1) / max(tokens, 1),
    }
    metrics = {f"moe/{name}": values.double().mean().item() for name, values in by_layer.items()}
    metrics["moe/max_load"] = by_layer["max_load"].max().item()
    metrics["moe/dead_experts"] = by_layer["dead_experts"].sum().item()
    for name, values in by_layer.items():
        for layer, value in zip(stats.layers, values.tolist(), strict=True):
            metrics[f"moe/layer_{layer}/{name}"] = value
    return metrics

"""What is wrong with one step, taken alone. `alarms.py` decides when that has gone on too long."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from moe_train.config.connections import ConnectionsConfig
from moe_train.config.model import ModelConfig
from moe_train.config.routing import PASSES, MoEConfig
from moe_train.records import RoutingStats, StepResult

# How far from even, K / E, towards 1: the K busiest's share of the choices, or one's of the tokens.
_COLLAPSED, _ALWAYS_CHOSEN = 0.7, 0.9
_UNDECIDED_NATS = 0.005  # below ln E
_LOGIT_SIZE = 10.0  # beyond ln E, which is where the z-loss alone would put them
_DROPPED = 0.25
_SHUT = 0.01


class Symptom(NamedTuple):
    kind: str
    layer: int | None
    part: str | None
    finding: str


def routing_symptoms(stats: RoutingStats, moe: MoEConfig) -> Iterator[Symptom]:
    for (name, own), pool in zip((stats.groups or {"": stats}).items(), moe.pools(), strict=True):
        for kind, place, finding in _pool_symptoms(own, pool):
            yield Symptom(kind, stats.layers[place], name or None, finding)


def _pool_symptoms(stats: RoutingStats, pool: MoEConfig) -> Iterator[tuple[str, int, str]]:
    experts = pool.experts
    columns = stats.counts, stats.entropy, stats.logit_size, stats.dropped
    for place, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        counts, entropy, size, dropped = row
        if not any(counts):
            continue
        if finding := _collapse(counts, pool.top_k):
            yield "collapse", place, finding
        if dropped > _DROPPED:
            yield "dropped", place, f"{dropped:.0%} of the router's choices were over capacity"
        if pool.router == "hash" or experts == 1:
            continue
        if math.log(experts) - entropy < _UNDECIDED_NATS:
            yield (
                "undecided",
                place,
                f"the router gives all {experts} experts nearly the same probability",
            )
        if size > _LOGIT_SIZE + math.log(experts):
            yield "router_logits", place, f"the router's logits have a typical size of {size:.3g}"


def _collapse(counts: list[int], top_k: int) -> str | None:
    even, total = top_k / len(counts), sum(counts)
    busiest = heapq.nlargest(top_k, range(len(counts)), key=counts.__getitem__)
    together, alone = sum(counts[n] for n in busiest) / total, top_k * counts[busiest[0]] / total
    if even == 1:
        return None
    if together > even + _COLLAPSED * (1 - even):
        who = numbered("expert", sorted(busiest))
        return f"{who} took {together:.0%} of the choices, where {even:.0%} is even"
    if alone > even + _ALWAYS_CHOSEN * (1 - even):
        return (
            f"expert {busiest[0]} took nearly every token, {alone / even:.1f} times an even share"
        )
    return None


def gradient_symptoms(result: StepResult, model: ModelConfig, step: int) -> Iterator[Symptom]:
    paths = model.paths
    pinned = paths.enabled and (paths.force or ("expert" if step <= paths.warmup_steps else None))
    idle: tuple[str, ...] = ()  # by design
    if pinned:
        idle = ("mlp",) if PASSES[pinned] else ("mlp", "experts", "router")
    for (block, component), norm in result.block_norms.items():
        if norm == 0 and component not in idle:
            yield Symptom("no_gradient", block, component, "its gradient is exactly 0")


def gate_symptoms(result: StepResult, connections: ConnectionsConfig) -> Iterator[Symptom]:
    if connections.kind != "heads":
        return
    mean, weight = (result.figures[f"topology/{key}"] for key in ("mean_gate", "sparsity_weight"))
    if mean < _SHUT or (mean > 1 - _SHUT and 0 < weight == connections.sparsity):
        state = "closed" if mean < _SHUT else "open"
        yield Symptom(
            "gate_collapse", None, None, f"nearly every gate is {state}, with a mean of {mean:.4f}"
        )


def numbered(noun: str, numbers: list[int], most: int = 8) -> str:
    more = f" and {len(numbers) - most} more" if len(numbers) > most else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:most]))}{more}"

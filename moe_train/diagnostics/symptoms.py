"""What is wrong with one step, taken alone. `alarms.py` decides when that has gone on too long."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from moe_train.config.routing import PASSES, MoEConfig, PathsConfig
from moe_train.config.seams import ROUTERS
from moe_train.records import RoutingStats, StepResult

# How far from even, K / E, towards 1: the K busiest's share of the choices, or one's of the tokens.
_COLLAPSED, _ALWAYS_CHOSEN = 0.7, 0.9
_UNDECIDED_NATS = 0.005  # below ln E
_LOGIT_SIZE = 10.0  # beyond ln E, which is where the z-loss alone would put them
_DROPPED = 0.25


class Symptom(NamedTuple):
    kind: str
    layer: int | None
    part: str | None
    finding: str


def routing_symptoms(stats: RoutingStats, layers: Sequence[MoEConfig]) -> Iterator[Symptom]:
    for group, (name, own) in enumerate((stats.groups or {"": stats}).items()):
        columns = map(Tensor.tolist, (own.counts, own.entropy, own.logit_size, own.dropped))
        for block, moe, *row in zip(stats.layers, layers, *columns, strict=True):
            for kind, finding in _pool_symptoms(moe.pools()[group], *row):
                yield Symptom(kind, block, name or None, finding)


def _pool_symptoms(
    pool: MoEConfig, counts: list[int], entropy: float, size: float, dropped: float
) -> Iterator[tuple[str, str]]:
    experts = pool.experts
    if not any(counts):
        return
    if finding := _collapse(counts[:experts], pool.top_k):
        yield "collapse", finding
    if dropped > _DROPPED:
        yield "dropped", f"{dropped:.0%} of the router's choices were over capacity"
    if experts == 1 or not ROUTERS.load(pool.router).learns:
        return
    if math.log(experts) - entropy < _UNDECIDED_NATS:
        yield "undecided", f"the router gives all {experts} experts nearly the same probability"
    if size > _LOGIT_SIZE + math.log(experts):
        yield "router_logits", f"the router's logits have a typical size of {size:.3g}"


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


def gradient_symptoms(result: StepResult, paths: PathsConfig, step: int) -> Iterator[Symptom]:
    pinned = paths.enabled and (paths.force or ("expert" if step <= paths.warmup_steps else None))
    idle: tuple[str, ...] = ()  # by design
    if pinned:
        idle = ("mlp",) if PASSES[pinned] else ("mlp", "experts", "router")
    for (block, component), norm in result.block_norms.items():
        if norm == 0 and component not in idle:
            yield Symptom("no_gradient", block, component, "its gradient is exactly 0")


def numbered(noun: str, numbers: list[int], most: int = 8) -> str:
    more = f" and {len(numbers) - most} more" if len(numbers) > most else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:most]))}{more}"

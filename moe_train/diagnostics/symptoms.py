"""What is wrong with one step, taken alone. `alarms.py` decides when that has gone on too long."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moe_train.config.routing import PASSES, MoEConfig, PathsConfig
from moe_train.config.seams import ROUTERS
from moe_train.diagnostics.baseline import Baseline, Pool, pools_in
from moe_train.records import RoutingStats, StepResult

# Thresholds are set from a reference: even routing or, for a trained router, its baseline if that
# lies further out.
# How far from there towards 1: the K busiest's share of the choices, or one's of the tokens.
_COLLAPSED = 0.7
_ALWAYS_CHOSEN = 0.9
_LEAST_RISE = 0.1  # of the way from even to 1, or a share that began near 1 would count on noise
_UNDECIDED_NATS = 0.005  # below ln E, or half as far below as the baseline if that is less
_LOGIT_SIZE = 10.0  # beyond ln E, which is where the z-loss alone would put them
_DROPPED = 0.25


class Symptom(NamedTuple):
    kind: str
    layer: int | None
    part: str | None
    finding: str


def routing_symptoms(
    stats: RoutingStats, layers: Sequence[MoEConfig], baseline: Baseline | None = None
) -> Iterator[Symptom]:
    for group, (name, pools) in enumerate(zip(stats.groups or [""], pools_in(stats), strict=True)):
        for place, (block, moe, now) in enumerate(zip(stats.layers, layers, pools, strict=True)):
            start = baseline.pools[group][place] if baseline else None
            for kind, finding in _pool_symptoms(moe.pools()[group], now, start):
                yield Symptom(kind, block, name or None, finding)


def _pool_symptoms(config: MoEConfig, now: Pool, start: Pool | None) -> Iterator[tuple[str, str]]:
    experts = config.experts
    most = math.log(experts)
    if not any(now.counts):
        return
    if start is None or not any(start.counts):
        start = Pool([0] * experts, entropy=-math.inf, logit_size=0, dropped=0)
    if finding := _collapse(now.counts[:experts], start.counts, config.top_k):
        yield "collapse", finding
    if now.dropped > start.dropped + _DROPPED * (1 - start.dropped):
        yield "dropped", f"{now.dropped:.0%} of the router's choices were over capacity"
    if experts == 1 or not ROUTERS.load(config.router).learns:
        return
    if most - now.entropy < min(_UNDECIDED_NATS, (most - start.entropy) / 2):
        yield "undecided", f"the router gives all {experts} experts nearly the same probability"
    if now.logit_size > _LOGIT_SIZE + max(most, start.logit_size):
        yield "router_logits", f"the router's logits have a typical size of {now.logit_size:.3g}"


def _collapse(counts: list[int], start: list[int], top_k: int) -> str | None:
    """Describe a collapse, if the counts show one. `start` is all zeros without a baseline."""
    even = top_k / len(counts)
    total = sum(counts)
    first_total = max(1, sum(start))
    if even == 1:
        return None

    def is_beyond(share: float, at_first: float, way: float) -> bool:
        usual = max(even, at_first)
        return share - usual > max(way * (1 - usual), _LEAST_RISE * (1 - even))

    def since(at_first: float) -> str:
        return f"; it was {at_first:.0%} at the start" if any(start) else ""

    busiest = heapq.nlargest(top_k, range(len(counts)), key=counts.__getitem__)
    together = sum(counts[n] for n in busiest) / total
    before = sum(start[n] for n in busiest) / first_total
    if is_beyond(together, before, _COLLAPSED):
        who = numbered("expert", sorted(busiest))
        return f"{who} took {together:.0%} of the choices, where {even:.0%} is even{since(before)}"
    for expert in busiest:
        alone = top_k * counts[expert] / total
        before = top_k * start[expert] / first_total
        if is_beyond(alone, before, _ALWAYS_CHOSEN):
            times = f"{alone / even:.1f} times an even share"
            return f"expert {expert} took nearly every token, {times}{since(before)}"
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

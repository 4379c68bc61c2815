"""How trained routers began a run. Their alarms and their drift are measured from there."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_train.diagnostics.metrics import pools_of
from moe_train.records import RoutingStats

# One small step is a few documents, and after many steps the routers are no longer as they began.
_STEPS = 5
_TOKENS = 16_384


class Pool(NamedTuple):
    """What one router did: its row of `RoutingStats`."""

    counts: list[int]
    entropy: float
    logit_size: float
    dropped: float


def pools_in(stats: RoutingStats) -> list[list[Pool]]:
    """Return what each router did, by group and layer."""
    pools = []
    for group in pools_of(stats):
        columns = group.counts, group.entropy, group.logit_size, group.dropped
        pools.append(list(map(Pool, *map(Tensor.tolist, columns))))
    return pools


def drift(counts: Tensor, start: Tensor) -> Tensor:
    """Return the total variation distance [M] between the shares of two counts [M, E].

    It is 0 for a layer that had no token at either time.
    """
    distance = (_shares(counts) - _shares(start)).abs().sum(1) / 2
    return distance * (counts.any(1) & start.any(1))


def _shares(counts: Tensor) -> Tensor:
    return counts.double() / counts.sum(1, keepdim=True).clamp_min(1)


class Baseline:
    """The routing of the first steps. It comes from global batches, so all ranks have the same."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {"steps": 0, "tokens": 0, "pools": []}
        self.steps: int = state["steps"]
        self._tokens: int = state["tokens"]
        self.pools = [[Pool(*pool) for pool in group] for group in state["pools"]]

    def state(self) -> dict[str, Any]:
        pools = [[list(pool) for pool in group] for group in self.pools]
        return {"steps": self.steps, "tokens": self._tokens, "pools": pools}

    @property
    def is_complete(self) -> bool:
        return self.steps >= _STEPS or self._tokens >= _TOKENS

    def add(self, stats: RoutingStats, tokens: int, without: Container[int | None]) -> None:
        """Add a step's counts, but for the layers in `without`. The first step gives all else."""
        self.steps += 1
        self._tokens += tokens
        if not self.pools:
            self.pools = pools_in(stats)
            return
        for group, new in zip(self.pools, pools_in(stats), strict=True):
            for place, layer in enumerate(stats.layers):
                if layer not in without:
                    group[place] = _merged(group[place], new[place])

    def counts(self) -> list[Tensor]:
        """Return each group's counts, [M, E]."""
        return [torch.tensor([pool.counts for pool in group]) for group in self.pools]

    def drift_metrics(self, stats: RoutingStats) -> dict[str, float]:
        if not self.pools:
            return {}
        by_layer = drift(stats.counts, torch.cat(self.counts(), 1))
        names = (f"moe/layer_{layer}/drift" for layer in stats.layers)
        each = dict(zip(names, by_layer.tolist(), strict=True))
        return {"moe/drift": by_layer.mean().item(), **each}


def _merged(old: Pool, new: Pool) -> Pool:
    counts = [a + b for a, b in zip(old.counts, new.counts, strict=True)]
    return (old if any(old.counts) else new)._replace(counts=counts)

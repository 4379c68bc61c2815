"""Makes a layout route as one process did, and notes where it would have chosen otherwise.

A flipped near-tie would change everything downstream of it. Replayed, it changes nothing, so the
comparison stays strict and no real fault can hide behind a flip.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from moe_train.engines.engine import replaced
from moe_train.models.moe_layer import MoELayer
from moe_train.routing.context import RoutingContext


class Routes:
    """One rank's routes in one step."""

    def __init__(self, layers: list[MoELayer], replay: Tensor | None = None) -> None:
        """`replay` is [M, T, K], for all of this rank's tokens."""
        self._layers, self._replay = layers, replay
        self._contexts: list[list[RoutingContext]] = [[] for _ in layers]  # by micro-batch
        self._seen: dict[tuple[int, int], Tensor] = {}  # by layer and micro-batch
        self._gaps: dict[tuple[int, int], Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for place, layer in enumerate(self._layers):
                choose = partial(self._choose, place, layer.gate.choose)
                stack.enter_context(replaced(layer.gate, "choose", choose))
            yield

    def chosen(self) -> Tensor:
        """[M, T, K]."""
        if not self._layers:
            return torch.zeros(0, 0, 0, dtype=torch.int64)
        parts = [self._seen[key] for key in sorted(self._seen)]
        return torch.cat(parts).view(len(self._layers), -1, parts[0].shape[1])

    def gaps(self) -> list[float]:
        """For each flipped token, how much more its own choice of experts scored."""
        return [gap for gaps in self._gaps.values() for gap in gaps.tolist()]

    def _choose(self, place: int, choose: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
        context = self._layers[place].context
        assert context is not None
        if context not in self._contexts[place]:
            self._contexts[place].append(context)
        micro_batch = self._contexts[place].index(context)
        own = self._seen[place, micro_batch] = choose(scores)
        if self._replay is None:
            return own
        given: Tensor = self._replay[place].split(len(own))[micro_batch].to(own.device)
        flipped = (own.sort().values != given.sort().values).any(1) & context.valid.flatten()
        gap = scores.gather(1, own).sum(1) - scores.gather(1, given).sum(1)
        self._gaps[place, micro_batch] = gap[flipped].abs()
        return given

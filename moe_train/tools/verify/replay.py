"""Makes a layout route as one process did, and notes where it would have chosen otherwise.

A flipped near-tie would change everything downstream of it. Replayed, it changes nothing, so the
comparison stays strict and no real fault can hide behind a flip.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from moe_train.routing.context import Tokens
from moe_train.routing.router import Router

_FIELDS = ("numbers", "scores", "indices")


class Routes:
    """One rank's routes in one step."""

    def __init__(self, model: nn.Module, replay: Mapping[str, Tensor] | None = None) -> None:
        """`replay` holds what `recorded` was after one process took the step in one micro-batch."""
        self._routers = {name: m for name, m in model.named_modules() if isinstance(m, Router)}
        self._replay = replay
        self.recorded: dict[str, Tensor] = {}
        self._gaps: dict[tuple[str, int], float] = {}  # by call and token

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, router in self._routers.items():
                stack.enter_context(router.choice_tap.hooked(partial(self._choose, name)))
            yield

    def gaps(self) -> list[float]:
        """For each flipped token, how far its scores were from those of the one process."""
        return list(self._gaps.values())

    def _choose(self, name: str, own: Tensor, scores: Tensor, tokens: Tokens) -> Tensor:
        call, numbers = f"routes/{name}/{tokens.depth}", tokens.numbers()
        if self._replay is None:
            for field, values in zip(_FIELDS, (numbers, scores, own), strict=True):
                self.recorded[f"{call}/{field}"] = values.clone().contiguous()
            return own
        if not len(own):  # a pass that one process had no need to make
            return own
        all_numbers, *theirs = (self._replay[f"{call}/{f}"].to(own.device) for f in _FIELDS)
        places = torch.searchsorted(all_numbers, numbers)
        their_scores, given = (values[places] for values in theirs)
        gaps = (scores - their_scores).abs().amax(1) / their_scores.abs().amax(1).clamp_min(1)
        # Rounding explains nothing if the very same scores give another choice here.
        gaps[_differ(self._routers[name].choose(their_scores), given)] = math.inf
        flipped = _differ(own, given) & tokens.valid
        for number, gap in zip(numbers[flipped].tolist(), gaps[flipped].tolist(), strict=True):
            self._gaps[call, number] = gap
        return given


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (first.sort().values != second.sort().values).any(1)

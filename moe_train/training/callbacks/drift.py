"""Measures how far trained routers have moved, on text that stays the same."""

from typing import Any

import torch
from torch import Tensor

from moe_train.diagnostics.baseline import drift
from moe_train.training.callbacks.callback import Callback


class RoutingDrift(Callback):
    def __init__(self, pretrained: bool) -> None:
        self._pretrained = pretrained
        self._start: list[list[float]] | None = None

    def measure(self, step: int, counts: Tensor) -> dict[str, float]:
        """`counts` [M, E] are the validation tokens that each expert took. It keeps step 0's."""
        if self._pretrained and step == 0:
            self._start = counts.tolist()
        if self._start is None:
            return {}
        start = torch.tensor(self._start, dtype=torch.float64)
        return {"val/routing_drift": drift(counts.cpu(), start).mean().item()}

    def state(self) -> dict[str, Any]:
        return {"start": self._start}

    def restore(self, state: dict[str, Any]) -> None:
        self._start = state["start"]

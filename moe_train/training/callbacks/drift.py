"""Measures how far pretrained routers have moved, on text that stays the same."""

from typing import Any

import torch
from torch import Tensor

from moe_train.diagnostics.baseline import drift
from moe_train.training.callbacks.callback import Callback


class RoutingDrift(Callback):
    def __init__(self, has_pretrained_routers: bool) -> None:
        self._has_pretrained_routers = has_pretrained_routers
        self._counts_at_start: list[list[float]] | None = None

    def measure(self, step: int, counts: Tensor) -> dict[str, float]:
        """Return the drift since step 0, from the validation tokens of each expert, [M, E]."""
        if self._has_pretrained_routers and step == 0:
            self._counts_at_start = counts.tolist()
        if self._counts_at_start is None:
            return {}
        start = torch.tensor(self._counts_at_start, dtype=torch.float64)
        return {"val/routing_drift": drift(counts.cpu(), start).mean().item()}

    def forget_start(self) -> None:
        self._counts_at_start = None

    def state(self) -> dict[str, Any]:
        return {"start": self._counts_at_start}

    def restore(self, state: dict[str, Any]) -> None:
        self._counts_at_start = state["start"]

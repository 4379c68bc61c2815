"""Makes an MoE block of transformers take given experts, which its router still weighs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from moe_train.errors import UserError
from moe_train.models.moe.routed_layer import RoutedLayer
from moe_train.routing.steering import Selection
from moe_train.routing.taps import TOP_K_CALLS, CallTap


class ReplayTap(CallTap):
    """Answers each `topk` over a block's experts, or their groups, from its layer's given routes.

    It surrounds the whole block, since some families choose outside their router's module.
    """

    def __init__(self, block: nn.Module, layer: RoutedLayer, selection: Selection) -> None:
        super().__init__(block)
        self._layer = layer
        self._selection = selection
        self._has_replayed = False

    def around(self, forward: Callable[[], Any]) -> Any:
        if self._layer.given_routes is None:
            return forward()
        self._has_replayed = False
        output = super().around(forward)
        if not self._has_replayed:
            raise UserError(
                f"{type(self.module).__name__} chooses its experts in a way that cannot be "
                "replayed; set objective.replay=false"
            )
        return output

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if function not in TOP_K_CALLS:
            return result
        tokens = self._layer.tokens
        assert tokens is not None
        scores: Tensor = args[0]
        experts, top_k, groups, top_groups, _ = self._selection
        width = scores.shape[-1]
        count = result.indices.shape[-1]
        if scores.numel() != len(tokens.ids) * width:  # such as the best experts within each group
            return result
        given = self._layer.given_for(tokens)
        if given.shape[1] > top_k:  # of several calls, of which a block does not know its own
            return result
        if width >= experts and count == top_k:
            self._has_replayed = True
            priorities = _of_experts(scores.view(-1, width), given, experts)
        elif (width, count) == (groups, top_groups):
            priorities = _of_groups(scores.view(-1, width), given, experts // groups)
        else:
            return result
        indices = priorities.topk(count).indices.view_as(result.indices)
        indices = indices.where(tokens.valid.view(*indices.shape[:-1], 1), result.indices)
        return torch.return_types.topk((scores.gather(-1, indices), indices))


def _of_experts(scores: Tensor, given: Tensor, experts: int) -> Tensor:
    """Rank the given experts first, in their order, and then any columns that stand for none."""
    width = scores.shape[1]
    priorities = pad(scores.detach().float().sigmoid(), (0, 1))
    priorities[:, :experts] = -1
    ranks = torch.arange(1 + given.shape[1], 1, -1, device=given.device).float().expand_as(given)
    return priorities.scatter_(1, given.where(given >= 0, width), ranks)[:, :width]


def _of_groups(scores: Tensor, given: Tensor, size: int) -> Tensor:
    """Rank the given experts' groups first. A family may give the others' experts no weight."""
    return scores.detach().scatter(1, given.clamp_min(0) // size, math.inf)

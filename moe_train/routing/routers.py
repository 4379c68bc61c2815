"""Routers choose experts and weights. They compute no loss and log nothing."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid

from moe_train.config.model import MoEConfig
from moe_train.records import RoutingRecord
from moe_train.routing.context import RoutingContext


class Router(nn.Module):
    """Top-k routing on a linear map's scores, in fp32 whatever the model's precision.

    Its buffers are controller state, which `controllers.py` moves once per step.
    """

    selection_bias: Tensor  # [E], added to the scores to choose experts but not to weight them
    previous_share: Tensor  # [E], of the assignments in the last global batch

    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.experts, self.top_k, self.scale = config.experts, config.top_k, config.scale
        # A lone weight normalised to 1 would pass no gradient back.
        self.normalize = config.normalize and config.top_k > 1
        self.weight = nn.Parameter(torch.empty(config.experts, hidden_size))
        self.reset_controllers(self.weight.device)

    def reset_controllers(self, device: torch.device) -> None:
        zeros = torch.zeros(self.experts, dtype=torch.float32, device=device)
        self.register_buffer("selection_bias", zeros)
        self.register_buffer("previous_share", zeros + 1 / self.experts)

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each expert's score, and the scores normalised to sum to 1. All are [T, E]."""
        raise NotImplementedError

    def choose(self, scores: Tensor) -> Tensor:
        """[T, E] -> [T, K] expert numbers."""
        return scores.topk(self.top_k).indices

    def forward(self, hidden: Tensor, context: RoutingContext | None = None) -> RoutingRecord:
        with torch.autocast(hidden.device.type, enabled=False):
            logits = linear(hidden.float(), self.weight.float())
            scores, probabilities = self.score(logits)
            indices = self.choose(scores.detach() + self.selection_bias)
            weights = scores.gather(1, indices)
            if self.normalize:
                weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-20)
        if context is not None:
            indices = indices.where(context.valid.reshape(-1, 1), self.experts)
        return RoutingRecord(indices, weights * self.scale, logits, probabilities)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the buffers in fp32 through `model.to(dtype)`: in bf16, 1 + 0.001 is 1."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.dtype != before[name].dtype:
                setattr(self, name, before[name].to(buffer.device))
        return self


class SoftmaxRouter(Router):
    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(1)
        return probabilities, probabilities


class SigmoidRouter(Router):
    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        # Normalising in log space survives a token whose scores all underflow.
        return logits.sigmoid(), logsigmoid(logits).softmax(1)


ROUTERS: dict[str, type[Router]] = {"softmax": SoftmaxRouter, "sigmoid": SigmoidRouter}

"""Each expert takes the tokens above its own threshold, so none looks at a later token."""

import math

import torch
from torch import Tensor
from torch.special import ndtri

from moe_train.config.routing import MoEConfig
from moe_train.routing.router import Router
from moe_train.routing.routers.threshold import positive_experts
from moe_train.routing.usage import Usage

_RATE = 0.5
_USUAL_INIT_STD = 0.03  # only for a first guess at the logits' spread


class ExpertChoiceRouter(Router):
    thresholds: Tensor  # [E], on the logits
    has_top_k = uses_bias = False

    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__(hidden_size, config)
        share = torch.full_like(self.selection_bias, min(self.top_k / self.experts, 1 - 1e-7))
        self.register_buffer("thresholds", -ndtri(share) * _USUAL_INIT_STD * math.sqrt(hidden_size))

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits, torch.nn.functional.logsigmoid(logits).softmax(1)

    def choose(self, scores: Tensor) -> Tensor:
        return positive_experts(scores - self.thresholds, self.config.max_k)

    def weigh(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()

    def update(self, usage: Usage, bias_rate: float) -> None:
        """Part of the step that would give each expert its share, were its logits normal."""
        super().update(usage, bias_rate)
        even = usage.visits * self.top_k / self.experts
        got, wanted = (ndtri((count + 0.5) / (usage.visits + 1)) for count in (usage.chosen, even))
        self.thresholds += _RATE * usage.spread() * (got - wanted)

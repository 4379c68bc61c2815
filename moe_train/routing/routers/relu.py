"""A token takes every expert whose logit is positive. An L1 loss holds their mean number."""

import torch
from torch import Tensor

from moe_train.config.routing import MoEConfig
from moe_train.records import Penalty
from moe_train.routing.balance import Routing
from moe_train.routing.router import Router
from moe_train.routing.routers.threshold import positive_experts
from moe_train.routing.usage import Usage

# The weight is _UNIT * sinh(pressure): multiplicative when large, and free to pass through 0,
# since with no L1 at all a model may still use too few experts.
_UNIT, _MOST_PRESSURE = 5e-3, 6.0
# The logits integrate the loss's gradient, so a controller that only integrated would oscillate.
_INTEGRAL, _PROPORTIONAL = 0.3, 4.0
_MOST_EXCESS = 0.4  # or the first steps, at half the experts, would overshoot and kill them all


class ReluRouter(Router):
    pressure: Tensor  # [1]
    l1_weight: Tensor  # [1]
    has_top_k = uses_bias = False

    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__(hidden_size, config)
        self.register_buffer("pressure", torch.zeros(1, dtype=torch.float32))
        self.register_buffer("l1_weight", torch.zeros(1, dtype=torch.float32))

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        # Through the softmax, the load loss reaches an expert that no token takes.
        return logits, logits.softmax(1)

    def choose(self, scores: Tensor) -> Tensor:
        return positive_experts(scores, self.config.max_k)

    def weigh(self, scores: Tensor) -> Tensor:
        return scores

    def penalties(self, routing: Routing) -> list[Penalty]:
        sizes = routing.logits.relu().sum(1)
        return [Penalty("l1", routing.sum_over_tokens(sizes), self.l1_weight[0])]

    def update(self, usage: Usage, bias_rate: float) -> None:
        super().update(usage, bias_rate)
        used, seen = usage.mean(usage.chosen.sum()), usage.visits > 0
        excess = (used / self.top_k).log().clamp(-_MOST_EXCESS, _MOST_EXCESS) * seen
        self.pressure.add_(_INTEGRAL * excess).clamp_(-_MOST_PRESSURE, _MOST_PRESSURE)
        push = (self.pressure + _PROPORTIONAL * excess).clamp(-_MOST_PRESSURE, _MOST_PRESSURE)
        self.l1_weight.copy_((_UNIT * push.sinh()).where(seen, self.l1_weight))

"""Routes tokens to cheaper or deeper paths, at a price that holds their mean cost on budget."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from moe_train.config.routing import MoEConfig, PathsConfig
from moe_train.records import RoutingRecord
from moe_train.routing.balance import Routing
from moe_train.routing.context import Tokens
from moe_train.routing.router import Router
from moe_train.routing.usage import Usage

_GUMBEL_STD = math.pi / math.sqrt(6)
_LEAST_SHARE = 5e-3
_DRIFT_RATE, _DRIFT_DECAY = 0.1, 0.005


class PathRouter(Router):
    """Its experts are the P paths. Every layer's holds the same price."""

    price: Tensor  # [1], of a unit of cost, in logits
    drift: Tensor  # [1], the price's recent change in a step

    def __init__(
        self, hidden_size: int, paths: PathsConfig, costs: list[float], init_std: float
    ) -> None:
        super().__init__(hidden_size, MoEConfig(experts=len(costs), top_k=1))
        self.paths, self.costs = paths, costs
        tilt = _tilt(costs, paths.budget)
        self.target_shares = [max(_LEAST_SHARE, share) for share in _tilted(costs, tilt)]
        self._count_steps()
        # Right for logits with Gumbel's distribution, and close for the normal ones at the start.
        scale = math.hypot(init_std * math.sqrt(hidden_size) / _GUMBEL_STD, paths.noise)
        self.bias = nn.Parameter(scale * torch.tensor([_log_prior(cost) for cost in costs]))
        self.register_buffer("price", torch.tensor([tilt * scale], dtype=torch.float32))
        self.register_buffer("drift", torch.zeros_like(self.price))

    def is_free(self) -> Tensor:
        """[1]. False under `force`, and during the warm-up."""
        return (self.steps >= self.paths.warmup_steps) & (self.paths.force is None)

    def project(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        logits = super().project(hidden, tokens) + self.bias
        return logits - logits.mean(1, keepdim=True)  # so that their spread is one that matters

    def choose(self, scores: Tensor) -> Tensor:
        best = (scores - self.price * _like(scores, self.costs)).argmax(1, keepdim=True)
        if not (self.paths.force or self.paths.warmup_steps):
            return best
        return best.where(self.is_free(), self.paths.choices.index(self.paths.force or "expert"))

    def forward(self, hidden: Tensor, tokens: Tokens) -> RoutingRecord:
        """A weight is exactly 1, with the gradient of its path's probability."""
        with torch.autocast(hidden.device.type, enabled=False):
            scores = logits = self.logits_tap(self.project(hidden.float(), tokens), tokens)
            probabilities = logits.softmax(1)
            if self.paths.noise and self.training and tokens.first_row is not None:
                scores = logits - self._noise_scale() * (-self._uniform(tokens).log()).log()
            indices = self._tapped_choice(scores.detach(), tokens)
            chosen = probabilities.gather(1, indices)
            weights = 1 + self.is_free() * (chosen - chosen.detach())
        return RoutingRecord(indices, weights, logits, probabilities)

    def load_loss(self, routing: Routing) -> Tensor:
        """The load-balancing loss, against shares that meet the budget; 1 a token at those.

        Against equal shares it would pull against the price for ever, until p saturated.
        """
        products = routing.shares * routing.mean_probabilities
        loss = (products / _like(products, self.target_shares)).sum(1)
        return routing.sum_over_sequences(loss) * self.is_free()[0]

    def mean_cost(self, usage: Usage) -> Tensor:
        return usage.mean(usage.chosen @ _like(usage.chosen, self.costs))

    def _noise_scale(self) -> Tensor:
        done = (self.steps - self.paths.warmup_steps) / self.paths.noise_steps
        return self.paths.noise * (1 - done).clamp(0, 1)


def update_price(routers: Sequence[PathRouter], usages: Sequence[Usage]) -> None:
    """After an applied step, from every layer's usage of the global batch.

    The step is in units of the scores' spread. With near-equal logits, a fixed one would throw
    all tokens from the cheapest path to the dearest and back. The logits drift as they learn, and
    the price learns that drift, or it would trail them and miss the budget on one side.
    """
    first, paths = routers[0], routers[0].paths
    excess = torch.stack([first.mean_cost(usage) for usage in usages]).mean() - paths.budget
    spread = torch.stack([usage.spread() for usage in usages]).mean()
    spread = spread.hypot(_GUMBEL_STD * first._noise_scale()[0])
    step = paths.rate * spread * excess.clamp(-1, 1) * (first.is_free() & (usages[0].visits > 0))
    for router in routers:
        router.drift += _DRIFT_RATE * step - _DRIFT_DECAY * router.drift
        router.price += step + router.drift
        router.steps += 1


def bisect(falling: Callable[[float], float], target: float, reach: float, rounds: int) -> float:
    """Where, within `reach` of 0, a falling function meets the target."""
    low, high = -reach, reach
    for _ in range(rounds):
        middle = (low + high) / 2
        low, high = (middle, high) if falling(middle) > target else (low, middle)
    return (low + high) / 2


def _like(tensor: Tensor, values: list[float]) -> Tensor:
    """`new_tensor` would wait for a GPU."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)


def _tilt(costs: list[float], budget: float) -> float:
    """That gives the prior the budget as its mean cost."""

    def mean_cost(tilt: float) -> float:
        return sum(map(math.prod, zip(_tilted(costs, tilt), costs, strict=True)))

    return bisect(mean_cost, budget, reach=50, rounds=40)


def _tilted(costs: list[float], tilt: float) -> list[float]:
    weights = [math.exp(_log_prior(cost) - tilt * cost) for cost in costs]
    return [weight / sum(weights) for weight in weights]


def _log_prior(cost: float) -> float:
    """A normal curve. A few very dear tokens would make each batch's mean cost erratic."""
    return -(cost**2) / 2

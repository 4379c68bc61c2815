"""What a router did, as sums that add up over passes, micro-batches and ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.routing.balance import entropy, expert_counts
from moe_train.routing.context import Decision

_LEAST_SPREAD = 1e-3  # or a controller that steps by the spread could stand still


class Usage(NamedTuple):
    visits: Tensor  # [] tokens routed, once for each pass
    chosen: Tensor  # [E] how often each expert was chosen
    taken: Tensor  # [E] of those, within its capacity
    probability: Tensor  # [E]
    logits: Tensor  # [E]
    squares: Tensor  # [E] of the logits
    entropy: Tensor  # [] in nats
    confidence: Tensor  # [] of the largest probability
    margins: Tensor  # [E, bins], a histogram for quantile balancing, and otherwise [E, 0]

    def mean(self, total: Tensor) -> Tensor:
        return total / self.visits.clamp_min(1)

    def spread(self) -> Tensor:
        """[E] the standard deviation of each logit over the tokens."""
        variance = self.mean(self.squares) - self.mean(self.logits).square()
        return variance.clamp_min(_LEAST_SPREAD**2).sqrt()


@torch.no_grad()
def usages_of(decision: Decision, routers: int = 1, margins: Tensor | None = None) -> list[Usage]:
    """Of each of the routers whose decisions, on as many tokens each, lie end to end."""
    tokens, record, taken = decision
    count, experts = len(taken) // routers, record.logits.shape[1]
    logits, probabilities = (
        values.where(tokens.valid[:, None], 0).view(routers, count, experts)
        for values in (record.logits, record.probabilities)
    )

    def counts(indices: Tensor) -> Tensor:
        return expert_counts(indices.reshape(routers, count * indices.shape[1]), experts)

    chosen = counts(record.indices)
    stacked = Usage(
        visits=tokens.valid.view(routers, count).sum(1),
        chosen=chosen,
        taken=chosen if taken is record.indices else counts(taken),
        probability=probabilities.sum(1),
        logits=logits.sum(1),
        squares=logits.square().sum(1),
        entropy=entropy(probabilities).sum(1),
        confidence=probabilities.amax(2).sum(1),
        margins=logits.new_empty(routers, experts, 0) if margins is None else margins,
    )
    return list(map(Usage._make, zip(*stacked, strict=True)))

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

    def mean(self, total: Tensor) -> Tensor:
        return total / self.visits.clamp_min(1)

    def spread(self) -> Tensor:
        """[E] the standard deviation of each logit over the tokens."""
        variance = self.mean(self.squares) - self.mean(self.logits).square()
        return variance.clamp_min(_LEAST_SPREAD**2).sqrt()


@torch.no_grad()
def usage_of(decision: Decision) -> Usage:
    tokens, record, taken = decision
    logits, probabilities = (
        values.where(tokens.valid[:, None], 0) for values in (record.logits, record.probabilities)
    )
    experts = logits.shape[1]
    chosen = expert_counts(record.indices, experts)
    return Usage(
        visits=tokens.valid.sum(),
        chosen=chosen,
        taken=chosen if taken is record.indices else expert_counts(taken, experts),
        probability=probabilities.sum(0),
        logits=logits.sum(0),
        squares=logits.square().sum(0),
        entropy=entropy(probabilities).sum(),
        confidence=probabilities.amax(1).sum(),
    )

"""One micro-batch's forward pass: every loss as a sum, and the routers' counts."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.engines.engine import Engine
from moe_train.objectives import Objective
from moe_train.records import Batch
from moe_train.routing.balance import BALANCE_LOSSES, balance_sums, entropy, expert_counts
from moe_train.routing.context import RoutingContext


class Sums(NamedTuple):
    """Each field adds up over micro-batches and ranks."""

    objective: Tensor  # []
    balance: Tensor  # [4], averaged over layers
    counts: Tensor  # [M, E]
    entropy: Tensor  # [M]


def loss_sums(
    engine: Engine, objective: Objective, scope: str, contexts: list[RoutingContext], batch: Batch
) -> Sums:
    loss = objective.loss_sum(engine.model, batch)
    layers, experts = engine.anatomy.layers, engine.anatomy.experts
    balance = loss.new_zeros(len(BALANCE_LOSSES))
    counts = loss.new_zeros(len(layers), experts, dtype=torch.int64)
    entropies = loss.new_zeros(len(layers))
    for place, layer in enumerate(layers):
        record = contexts[place].record
        share = layer.gate.previous_share if scope == "global" else None
        # Layer by layer: pooled first, opposite collapses would cancel.
        balance = balance + balance_sums(record, batch.valid, share) / len(layers)
        counts[place] = expert_counts(record.indices.view(1, -1), experts)[0]
        token_entropy = entropy(record.probabilities.detach())
        entropies[place] = token_entropy.where(batch.valid.flatten(), 0).sum()
    return Sums(loss, balance, counts, entropies)

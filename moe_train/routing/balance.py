"""The balance losses. Each is a sum over rows, so none depends on how rows are split up."""

import math

import torch
from torch import Tensor

from moe_train.routing.context import Decision

BALANCE_LOSSES = ("load", "z", "importance", "entropy")


def balance_sums(decision: Decision, lengths: Tensor, share: Tensor | None = None) -> Tensor:
    """One router's `BALANCE_LOSSES`, each row weighted by its length. Returns [4].

    `lengths` [R] counts a row's valid tokens, however many of them reached the router.
    `share` [E] replaces each row's own expert shares in the load loss.
    """
    own_share, probability = row_shares(decision, len(lengths))
    losses = [
        load_loss(own_share if share is None else share, probability),
        row_means(z_loss(decision.record.logits)[:, None], decision, len(lengths))[:, 0],
        importance_loss(probability),
        entropy_loss(probability),
    ]
    return (torch.stack(losses) * lengths).sum(1)


def row_shares(decision: Decision, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's shares of the choices, and its mean probabilities. Both are [R, E].

    A row that has none is uniform, which is balanced and has no gradient.
    """
    tokens, record, _ = decision
    experts = record.logits.shape[1]
    slots = tokens.rows[:, None] * (experts + 1) + record.indices
    counts = expert_counts(slots, rows * (experts + 1)).view(rows, -1)[:, :-1]
    totals = counts.sum(1, keepdim=True)
    probability = row_means(record.probabilities, decision, rows)
    return (
        (counts / totals.clamp_min(1)).where(totals > 0, 1 / experts),
        probability.where(probability.any(1, keepdim=True), 1 / experts),
    )


def row_means(values: Tensor, decision: Decision, rows: int) -> Tensor:
    """Over each row's valid tokens, or 0. [T, N] -> [R, N]."""
    tokens = decision.tokens
    places = tokens.rows.where(tokens.valid, rows)  # padding goes to a row that is cut off
    sums = values.new_zeros(rows + 1, values.shape[1]).index_add(0, places, values)
    return sums[:rows] / expert_counts(places, rows).clamp_min(1)[:, None]


def expert_counts(indices: Tensor, experts: int) -> Tensor:
    """How often each expert is named, without the empty slots. Returns [E]."""
    named = indices.flatten().clamp_max(experts)
    return named.new_zeros(experts + 1).scatter_add_(0, named, torch.ones_like(named))[:-1]


def load_loss(share: Tensor, probability: Tensor) -> Tensor:
    """Grows when the experts that get the tokens also get the probability; 1 at balance."""
    return probability.shape[-1] * (share * probability).sum(-1)


def z_loss(logits: Tensor) -> Tensor:
    """Keeps a token's logits small. [T, E] -> [T]."""
    return logits.logsumexp(-1).square()


def importance_loss(probability: Tensor) -> Tensor:
    """The squared coefficient of variation of the experts' mean probabilities; 0 at balance."""
    return probability.var(-1, correction=0) / probability.mean(-1).square()


def entropy_loss(probability: Tensor) -> Tensor:
    """0 when the mean probabilities are uniform, and 1 when one expert has them all."""
    experts = probability.shape[-1]
    if experts == 1:
        return probability.new_zeros(probability.shape[:-1])
    return 1 - entropy(probability) / math.log(experts)


def entropy(probability: Tensor) -> Tensor:
    """In nats, over the last dimension, with a finite gradient where a probability is 0."""
    return -(probability * probability.clamp_min(1e-30).log()).sum(-1)

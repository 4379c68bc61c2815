"""The auxiliary losses. Each is a sum over sequences, so none depends on how they are split up.

A router has seen T tokens of R sequences, and given each K of its E experts. Several routers go
through a loss at once, as if they were one with the sequences of all.
"""

import math

import torch
from torch import Tensor

from moe_train.routing.context import Decision
from moe_train.sequence_parts import Part


class Routing:
    """What routers did with one micro-batch. Padding has no part in a share, a mean or a sum."""

    indices: Tensor  # [T, K]; E marks an empty slot
    weights: Tensor  # [T, K]
    logits: Tensor  # [T, E]
    probabilities: Tensor  # [T, E]
    shares: Tensor  # [R, E] of the choices: each sequence's, or the previous global batch's
    mean_probabilities: Tensor  # [R, E]

    def __init__(
        self,
        decision: Decision,
        lengths: Tensor,
        shares: Tensor | None = None,
        part: Part | None = None,
    ) -> None:
        """`lengths` [R] counts a sequence's tokens, however many of them reached the router.

        With a `part`, it counts this rank's, and shares and means are still of whole sequences.
        """
        self._total = part.total if part else lambda values: values
        tokens, record, _ = decision
        self.indices, self.weights, self.logits, self.probabilities = record
        rows, experts = len(lengths), record.logits.shape[1]
        self._lengths, self._rows = lengths, tokens.rows.where(tokens.valid, rows)
        self._seen = self._total(expert_counts(self._rows, rows)).clamp_min(1)[:, None]
        if shares is None:
            slots = tokens.rows[:, None] * (experts + 1) + record.indices
            counts = expert_counts(slots.flatten(), rows * (experts + 1)).view(rows, -1)[:, :-1]
            counts = self._total(counts)
            totals = counts.sum(1, keepdim=True)
            shares = (counts / totals.clamp_min(1)).where(totals > 0, 1 / experts)
        self.shares = shares.expand(rows, experts)
        # A sequence without tokens is uniform, which is balanced and has no gradient.
        means = self._means(record.probabilities)
        self.mean_probabilities = means.where(means.any(1, keepdim=True), 1 / experts)

    def sum_over_sequences(self, values: Tensor) -> Tensor:
        """[R] -> [], in which a sequence counts once for each of its tokens."""
        return (values * self._lengths).sum()

    def sum_over_tokens(self, values: Tensor) -> Tensor:
        """[T] -> []."""
        return self.sum_over_sequences(self._means(values[:, None])[:, 0])

    def _means(self, values: Tensor) -> Tensor:
        """[T, N] -> [R, N]. Padding goes to a row that is cut off."""
        sums = values.new_zeros(len(self._lengths) + 1, values.shape[1])
        return self._total(sums.index_add(0, self._rows, values)[:-1]) / self._seen


class BalanceLoss:
    """An auxiliary loss on a router's decisions. It keeps no state between calls."""

    def total(self, routing: Routing) -> Tensor:
        """A sum over tokens, by one of `routing`'s two sums. The step divides it by their count."""
        raise NotImplementedError(f"{type(self).__name__} must define total")


class LoadLoss(BalanceLoss):
    """Grows when the experts that get the tokens also get the probability; 1 at balance."""

    def total(self, routing: Routing) -> Tensor:
        products = routing.shares * routing.mean_probabilities
        return routing.sum_over_sequences(products.shape[1] * products.sum(1))


class ZLoss(BalanceLoss):
    """Keeps a token's logits small."""

    def total(self, routing: Routing) -> Tensor:
        return routing.sum_over_tokens(routing.logits.logsumexp(1).square())


class ImportanceLoss(BalanceLoss):
    """The squared coefficient of variation of the experts' mean probabilities; 0 at balance."""

    def total(self, routing: Routing) -> Tensor:
        means = routing.mean_probabilities
        return routing.sum_over_sequences(means.var(1, correction=0) / means.mean(1).square())


class EntropyLoss(BalanceLoss):
    """0 when the mean probabilities are uniform, and 1 when one expert has them all."""

    def total(self, routing: Routing) -> Tensor:
        means = routing.mean_probabilities
        if (experts := means.shape[1]) == 1:
            return means.new_zeros(())
        return routing.sum_over_sequences(1 - entropy(means) / math.log(experts))


def expert_counts(indices: Tensor, experts: int) -> Tensor:
    """How often each expert is named, without the empty slots. [..., N] -> [..., E]."""
    named = indices.clamp_max(experts)
    counts = named.new_zeros(*named.shape[:-1], experts + 1)
    return counts.scatter_add_(-1, named, torch.ones_like(named))[..., :-1]


def entropy(probability: Tensor) -> Tensor:
    """In nats, over the last dimension, with a finite gradient where a probability is 0."""
    return -(probability * probability.clamp_min(1e-30).log()).sum(-1)

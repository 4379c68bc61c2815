"""The balance losses. Each is a sum over rows, so none depends on how rows are split up."""

import math

import torch
from torch import Tensor

from moe_train.records import RoutingRecord

BALANCE_LOSSES = ("load", "z", "importance", "entropy")


def balance_sums(record: RoutingRecord, valid: Tensor, share: Tensor | None = None) -> Tensor:
    """One layer's `BALANCE_LOSSES`, each row weighted by its valid tokens. Returns [4].

    `valid` is [R, L]. `share` [E] replaces each row's own expert shares in the load loss.
    """
    experts = record.logits.shape[1]
    tokens = valid.sum(1)
    probability = record.probabilities.view(*valid.shape, experts).where(valid[..., None], 0).sum(1)
    # A row of padding has no weight, but its losses must still be finite.
    probability = (probability / tokens.clamp_min(1)[:, None]).where(
        tokens[:, None] > 0, 1 / experts
    )
    if share is None:
        counts = expert_counts(record.indices.view(len(valid), -1), experts)
        share = counts / counts.sum(1, keepdim=True).clamp_min(1)
    return torch.stack(
        [
            (load_loss(share, probability) * tokens).sum(),
            z_loss(record.logits).where(valid.flatten(), 0).sum(),
            (importance_loss(probability) * tokens).sum(),
            (entropy_loss(probability) * tokens).sum(),
        ]
    )


def expert_counts(indices: Tensor, experts: int) -> Tensor:
    """How often each row names each expert, without its empty slots. [R, N] -> [R, E]."""
    counts = indices.new_zeros(len(indices), experts + 1)
    return counts.scatter_add_(1, indices.clamp_max(experts), torch.ones_like(indices))[:, :-1]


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

"""Figures for routing decisions, given as `chosen` [T, E]: whether each token took each expert."""

import math

import torch
from torch import Tensor

from moe_train.checkpoint.dynamics import Dynamics

_LEAST_COUNT = 2  # of a token, for it to be typical of an expert


def chosen_in(dynamics: Dynamics, router: str) -> Tensor:
    """In a token's first pass through the layer."""
    experts, key = dynamics.index.routers[router].experts, f"probe/routes/{router}/0"
    tokens = dynamics.index.tensors["probe/ids"].shape[0]
    chosen = torch.zeros(tokens, experts + 1, dtype=torch.bool)
    if f"{key}/tokens" in dynamics:
        chosen[dynamics[f"{key}/tokens"][:, None], dynamics[f"{key}/indices"].long()] = True
    return chosen[:, :-1]


def saturation(chosen: Tensor, final: Tensor) -> float:
    """The share of the final choices that are already made."""
    return float((chosen & final).sum() / final.sum())


def churn(chosen: Tensor, previous: Tensor) -> float:
    """The share of the tokens whose set of experts has changed."""
    return float((chosen != previous).any(1).double().mean())


def coactivation(chosen: Tensor) -> Tensor:
    """[E, E]: of the tokens that take the row's expert, the share that take the column's too."""
    together = chosen.double().T @ chosen.double()
    return together / together.diagonal().clamp_min(1)[:, None]


def similarity(stacks: list[Tensor]) -> Tensor:
    """[E, E] cosines between the experts, each with all its weights as one vector."""
    flat = (stack.flatten(1).double() for stack in stacks)
    products = torch.stack([rows @ rows.T for rows in flat]).sum(0)
    lengths = products.diagonal().sqrt()
    return products / lengths / lengths[:, None]


def counts_by_source(chosen: Tensor, sources: Tensor, count: int) -> Tensor:
    """[S, E]."""
    counts = torch.zeros(count, chosen.shape[1], dtype=torch.float64)
    return counts.index_add_(0, sources, chosen.double())


def specialisation(counts: Tensor) -> float:
    """The share of the uncertainty about a token's source that knowing its expert removes."""
    joint = counts / counts.sum()
    marginals = joint.sum(1), joint.sum(0)
    source, expert, both = (torch.special.entr(p).sum() for p in (*marginals, joint))
    return float((source + expert - both) / source) if source > 1e-12 else math.nan


def typical_tokens(chosen: Tensor, ids: Tensor, most: int = 8) -> list[list[int]]:
    """For each expert, the ids that it takes most above chance: by count times log of lift."""
    distinct, which = ids.unique(return_inverse=True)
    counts = counts_by_source(chosen, which, len(distinct)).T  # [E, V]
    by_chance = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum()
    merit = (counts * (counts / by_chance).log()).where(counts >= _LEAST_COUNT, 0)
    best, order = merit.sort(dim=1, descending=True, stable=True)
    return [
        distinct[row[:most][top[:most] > 0]].tolist() for top, row in zip(best, order, strict=True)
    ]


def explained_by_id(chosen: Tensor, ids: Tensor) -> tuple[float, float]:
    """The share of the choices that a table by token id gets right, and one row for all ids.

    Each token is looked up in a table of the others, so that an id seen once explains nothing.
    """
    distinct, which = ids.unique(return_inverse=True)
    counts = counts_by_source(chosen, which, len(distinct)).float()
    overall = counts.sum(0) / (counts.sum() + 1)  # below 1, so it only breaks ties
    wanted = torch.arange(chosen.shape[1]) < chosen.sum(1, keepdim=True)

    def share_right(merit: Tensor) -> float:
        guesses = merit.argsort(dim=1, descending=True, stable=True)
        return float((chosen.gather(1, guesses) & wanted).sum() / chosen.sum())

    return share_right(counts[which] - chosen.float() + overall), share_right(
        overall.expand(chosen.shape)
    )


def off_diagonal(matrix: Tensor) -> Tensor:
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)]

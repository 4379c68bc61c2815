"""Metrics of routing decisions, given as `chosen` [T, E]: whether each token took each expert."""

import math

import torch
from torch import Tensor

from moe_train.checkpoint.dynamics import Dynamics

_LEAST_COUNT = 2  # of a token, for it to be typical of an expert


def chosen_in(dynamics: Dynamics, router: str) -> Tensor:
    """Return a router's decisions on the probe batch, in each token's first pass."""
    experts = dynamics.index.routers[router].experts
    tokens = dynamics.index.tensors["probe/ids"].shape[0]
    first_pass = f"probe/routes/{router}/0"
    chosen = torch.zeros(tokens, experts + 1, dtype=torch.bool)  # the last column is "no expert"
    if f"{first_pass}/tokens" in dynamics:
        routed_tokens = dynamics[f"{first_pass}/tokens"]
        indices = dynamics[f"{first_pass}/indices"].long()
        chosen[routed_tokens[:, None], indices] = True
    return chosen[:, :-1]


def saturation(chosen: Tensor, final: Tensor) -> float:
    """Return the share of the final choices that are already made."""
    return float((chosen & final).sum() / final.sum())


def churn(chosen: Tensor, previous: Tensor) -> float:
    """Return the share of the tokens whose set of experts has changed."""
    return float((chosen != previous).any(1).double().mean())


def coactivation(chosen: Tensor) -> Tensor:
    """Return [E, E]: the share of the tokens of the row's expert that take the column's too."""
    together = chosen.double().T @ chosen.double()
    return together / together.diagonal().clamp_min(1)[:, None]


def similarity(stacks: list[Tensor]) -> Tensor:
    """Return the cosines [E, E] between the experts, each with all its weights as one vector."""
    flat = (stack.flatten(1).double() for stack in stacks)
    inner_products = torch.stack([rows @ rows.T for rows in flat]).sum(0)
    lengths = inner_products.diagonal().sqrt()
    return inner_products / lengths / lengths[:, None]


def counts_by_source(chosen: Tensor, sources: Tensor, count: int) -> Tensor:
    """Return [count, E]: how many tokens each expert took from each of the tokens' `sources`."""
    counts = torch.zeros(count, chosen.shape[1], dtype=torch.float64)
    return counts.index_add_(0, sources, chosen.double())


def specialisation(counts: Tensor) -> float:
    """Return the share of the uncertainty about a token's source that its expert removes."""
    joint = counts / counts.sum()
    source_entropy = torch.special.entr(joint.sum(1)).sum()
    expert_entropy = torch.special.entr(joint.sum(0)).sum()
    mutual_information = source_entropy + expert_entropy - torch.special.entr(joint).sum()
    return float(mutual_information / source_entropy) if source_entropy > 1e-12 else math.nan


def typical_tokens(chosen: Tensor, ids: Tensor, most: int = 8) -> list[list[int]]:
    """Return the ids that each expert takes most above chance, by count times the log of lift."""
    distinct_ids, places = ids.unique(return_inverse=True)
    counts = counts_by_source(chosen, places, len(distinct_ids)).T  # [E, V]
    by_chance = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum()
    scores = (counts * (counts / by_chance).log()).where(counts >= _LEAST_COUNT, 0)
    ranked = scores.sort(dim=1, descending=True, stable=True)
    best_ids = distinct_ids[ranked.indices[:, :most]]
    is_above_chance = ranked.values[:, :most] > 0
    return [row[kept].tolist() for row, kept in zip(best_ids, is_above_chance, strict=True)]


def explained_by_id(chosen: Tensor, ids: Tensor) -> tuple[float, float]:
    """Return the shares of the choices that a table by token id, and the load alone, get right.

    Each token is looked up in a table of the others, so that an id seen once explains nothing.
    """
    distinct_ids, places = ids.unique(return_inverse=True)
    counts = counts_by_source(chosen, places, len(distinct_ids)).float()
    load = counts.sum(0) / (counts.sum() + 1)  # below 1, so it only breaks ties
    is_guessed = torch.arange(chosen.shape[1]) < chosen.sum(1, keepdim=True)

    def share_right(scores: Tensor) -> float:
        guesses = scores.argsort(dim=1, descending=True, stable=True)
        return float((chosen.gather(1, guesses) & is_guessed).sum() / chosen.sum())

    by_id = share_right(counts[places] - chosen.float() + load)
    by_load = share_right(load.expand(chosen.shape))
    return by_id, by_load


def off_diagonal(matrix: Tensor) -> Tensor:
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)]

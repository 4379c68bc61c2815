"""Metrics of one matrix, and similarities of two sets of activations, all computed in float64."""

import math

import torch
from torch import Tensor

_EPSILON = torch.finfo(torch.float32).eps  # of the stored values
_METRICS = "effective_rank", "condition_number", "gini", "hoyer", "frobenius", "spectral", "nuclear"


def matrix_metrics(matrix: Tensor) -> dict[str, float]:
    """Return a matrix's rank, sparsity and norms. A metric that is undefined for it is NaN."""
    matrix = matrix.double()
    if not matrix.isfinite().all():
        return dict.fromkeys(_METRICS, math.nan)
    singular = torch.linalg.svdvals(matrix)
    significant = singular[singular > _noise_floor(singular)]
    shares = significant / significant.sum()
    is_zero = not len(significant)
    has_full_rank = len(significant) == len(singular)
    condition = singular[0] / singular[-1] if has_full_rank else math.inf

    magnitudes = matrix.abs().flatten().sort().values
    count = len(magnitudes)
    l1_norm = magnitudes.sum()
    l2_norm = magnitudes.norm()
    centred_ranks = 2 * torch.arange(1, count + 1) - count - 1
    metrics: dict[str, Tensor | float] = {
        "effective_rank": 0 if is_zero else (-shares @ shares.log()).exp(),
        "condition_number": math.nan if is_zero else condition,
        "gini": (centred_ranks * magnitudes).sum() / (count * l1_norm),
        "hoyer": (math.sqrt(count) - l1_norm / l2_norm) / (math.sqrt(count) - 1),
        "frobenius": l2_norm,
        "spectral": singular[0],
        "nuclear": singular.sum(),
    }
    return {name: float(value) for name, value in metrics.items()}


def cka(first: Tensor, second: Tensor) -> float:
    """Return the linear centred kernel alignment of two [T, d] sets of activations."""
    x, y = _centred(first), _centred(second)
    return float((x.T @ y).norm() ** 2 / ((x.T @ x).norm() * (y.T @ y).norm()))


def pwcca(first: Tensor, second: Tensor) -> float:
    """Return the mean canonical correlation, weighted by each direction's share of `first`."""
    x, y = _centred(first), _centred(second)
    if not (x.isfinite().all() and y.isfinite().all() and x.any() and y.any()):
        return math.nan
    x_basis, y_basis = _basis(x), _basis(y)
    directions, correlations, _ = torch.linalg.svd(x_basis.T @ y_basis, full_matrices=False)
    weights = ((x_basis @ directions).T @ x).abs().sum(1)
    return float(weights @ correlations.clamp_max(1) / weights.sum())


def _centred(activations: Tensor) -> Tensor:
    return activations.double() - activations.double().mean(0)


def _basis(activations: Tensor) -> Tensor:
    """Return orthonormal columns that span them, without the directions that are only rounding."""
    left, singular, _ = torch.linalg.svd(activations, full_matrices=False)
    basis: Tensor = left[:, singular > _noise_floor(singular)]
    return basis


def _noise_floor(singular: Tensor) -> Tensor:
    """Return the most that rounding each entry to fp32 can move a singular value."""
    floor: Tensor = _EPSILON * singular.norm()
    return floor

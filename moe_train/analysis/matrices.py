"""Figures for one matrix, and for two sets of activations. All are computed in float64."""

import math

import torch
from torch import Tensor

_EPSILON = torch.finfo(torch.float32).eps  # of the stored values


def matrix_figures(matrix: Tensor) -> dict[str, float]:
    """Those that a matrix of zeros lacks are NaN, as are all of one that is not finite."""
    matrix = matrix.double()
    if not matrix.isfinite().all():
        names = matrix_figures(torch.eye(2)).keys()
        return dict.fromkeys(names, math.nan)
    singular = torch.linalg.svdvals(matrix)
    real = singular[singular > _noise_floor(singular)]
    share = real / real.sum()
    sizes = matrix.abs().flatten().sort().values
    count, total, length = len(sizes), sizes.sum(), sizes.norm()
    ranks = 2 * torch.arange(1, count + 1) - count - 1
    condition = real[0] / real[-1] if len(real) == len(singular) else math.inf
    figures: dict[str, Tensor | float] = {
        "effective_rank": (-share @ share.log()).exp() if len(real) else 0,
        "condition_number": condition if len(real) else math.nan,
        "gini": (ranks * sizes).sum() / (count * total),
        "hoyer": (math.sqrt(count) - total / length) / (math.sqrt(count) - 1),
        "frobenius": length,
        "spectral": singular[0],
        "nuclear": singular.sum(),
    }
    return {name: float(value) for name, value in figures.items()}


def cka(first: Tensor, second: Tensor) -> float:
    """Linear centred kernel alignment of two [T, d] sets of activations."""
    x, y = _centred(first), _centred(second)
    return float((x.T @ y).norm() ** 2 / ((x.T @ x).norm() * (y.T @ y).norm()))


def pwcca(first: Tensor, second: Tensor) -> float:
    """The canonical correlations, weighted by how much of `first` each direction accounts for."""
    x, y = _centred(first), _centred(second)
    if not (x.isfinite().all() and y.isfinite().all() and x.any() and y.any()):
        return math.nan
    basis, other = _basis(x), _basis(y)
    directions, correlations, _ = torch.linalg.svd(basis.T @ other, full_matrices=False)
    weights = ((basis @ directions).T @ x).abs().sum(1)
    return float(weights @ correlations.clamp_max(1) / weights.sum())


def _centred(activations: Tensor) -> Tensor:
    return activations.double() - activations.double().mean(0)


def _basis(activations: Tensor) -> Tensor:
    """Orthonormal columns that span it, without the directions that are only rounding."""
    left, singular, _ = torch.linalg.svd(activations, full_matrices=False)
    basis: Tensor = left[:, singular > _noise_floor(singular)]
    return basis


def _noise_floor(singular: Tensor) -> Tensor:
    """Rounding each entry to fp32 moves no singular value by more than this."""
    floor: Tensor = _EPSILON * singular.norm()
    return floor

"""Quantile balancing: the change of each selection bias that gives its expert an even share.

A token's cutoff lies halfway between its K-th and its next best biased score, and an expert's
margin is its biased score less the cutoff. So the wanted change is minus a quantile of an expert's
margins. Quantiles do not add up over micro-batches and ranks, but histograms do.

Both functions are continuous in the scores. With hard bins or a sharp quantile, a rounding error
could move a bias by a whole bin, and two parallelism strategies would drift apart.
"""

import math

import torch
from torch import Tensor

# The bins are evenly spaced in asinh(margin / _FINEST), since the scale of scores is not known.
_FINEST, _WIDEST, _MIDDLE = 1e-4, 16.0, 64
_SPACING, _BINS = math.asinh(_WIDEST / _FINEST) / _MIDDLE, 2 * _MIDDLE + 1
_BAND = 0.2  # of an even share: the ranks around the quantile, over which it is averaged


def margin_histogram(scores: Tensor, top_k: int, valid: Tensor) -> Tensor:
    """Biased scores [..., T, E], and which tokens count [..., T] -> [..., E, bins].

    A margin is split between the two bins nearest to it.
    """
    best = scores.topk(min(top_k + 1, scores.shape[-1])).values
    margins = (scores - best[..., -2:].mean(-1, keepdim=True)).mT.nan_to_num()
    place = ((margins / _FINEST).asinh() / _SPACING + _MIDDLE).clamp(0, _BINS - 1)
    below, counted = place.long().clamp_max(_BINS - 2), valid[..., None, :].to(place.dtype)
    upper = (place - below) * counted
    histogram = place.new_zeros(*place.shape[:-1], _BINS)
    return histogram.scatter_add_(-1, below, counted - upper).scatter_add_(-1, below + 1, upper)


def balancing_shift(histogram: Tensor, chosen: Tensor) -> Tensor:
    """[E, bins], and how often each expert was chosen [E] -> [E], to add to the biases.

    It aims to change each count by its real shortfall. So it also settles at an even load under
    noise or group-limited selection, where a positive margin does not always mean a choice.
    """
    points = _FINEST * (_SPACING * (torch.arange(_BINS, device=chosen.device) - _MIDDLE)).sinh()
    up_to, even = histogram.cumsum(1), chosen.mean(dtype=histogram.dtype)
    band, tokens = (_BAND * even).clamp_min(1), up_to[:, -1]
    passed_over = up_to[:, _MIDDLE - 1 : _MIDDLE + 1].mean(1) + chosen - even
    rank = passed_over.clamp(band / 2, tokens - band / 2)
    is_lower = ((rank[:, None] - up_to[:, :-1]) / band + 0.5).clamp(0, 1)
    quantiles = (is_lower * points.diff()).sum(1)
    return (quantiles.mean() - quantiles).where(even > 0, 0)

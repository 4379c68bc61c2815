"""Chooses the positions that the masked objective covers, and what each shows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moe_train.config.objective import ObjectiveConfig


class Cover(NamedTuple):
    """[R, L] booleans. A covered position that is neither masked nor randomised is kept."""

    covered: Tensor
    masked: Tensor
    randomised: Tensor


def cover(
    content: Tensor, generators: list[np.random.Generator], settings: ObjectiveConfig
) -> Cover:
    """Cover spans of the positions that `content` marks."""
    fates = np.full(content.shape, np.nan)
    for row, eligible, rng in zip(fates, content.cpu().numpy(), generators, strict=True):
        places = np.flatnonzero(eligible)[span_places(int(eligible.sum()), rng, settings)]
        row[places] = rng.random(len(places))
    fate = torch.from_numpy(fates).to(content.device)
    masked = fate >= settings.randomised + settings.kept
    return Cover(~fate.isnan(), masked, fate < settings.randomised)


def span_places(
    length: int, rng: np.random.Generator, settings: ObjectiveConfig
) -> NDArray[np.int64]:
    """Return floor(rate x length) rising places, in spans that touch only for lack of room."""
    count = math.floor(round(settings.mask_rate * length, 9))  # 0.29 * 100 is 28.999...
    if settings.span_lengths == "geometric":
        lengths = rng.geometric(1 / settings.span_mean, count)
    else:
        lengths = 1 + rng.poisson(settings.span_mean - 1, count)
    lengths = np.diff(np.unique(np.minimum(lengths.cumsum(), count)), prepend=0)
    gaps = length - count + 1  # before, between and after the positions that stay
    before = np.sort(rng.choice(gaps, len(lengths), replace=len(lengths) > gaps))
    return np.arange(count) + np.repeat(before, rng.permutation(lengths))

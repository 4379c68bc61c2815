"""Predictors that know only the last value that the model saw of a column, or nothing."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Cases(NamedTuple):
    """[N] for one target column."""

    last: Tensor  # NaN where there is none
    wanted: Tensor
    weight: Tensor

    @classmethod
    def joined(cls, parts: Iterable["Cases"]) -> "Cases":
        return cls(*(torch.cat(field).double() for field in zip(*parts, strict=True)))

    def mean(self, losses: Tensor) -> float:
        return ((losses * self.weight).sum() / self.weight.sum()).item()


def real_baseline(train: Cases, val: Cases) -> float:
    """The squared error of the better of the training mean and the last value."""
    mean = train.wanted.mean().nan_to_num().item()
    return min(val.mean((guess - val.wanted) ** 2) for guess in (mean, val.last.nan_to_num(mean)))


def category_baseline(train: Cases, val: Cases, size: int) -> float:
    """The cross-entropy of the better of a unigram and a bigram, smoothed as by Witten and Bell."""

    def codes(cases: Cases) -> tuple[Tensor, Tensor]:
        return cases.last.nan_to_num(size).long(), cases.wanted.long()

    (before, after), (context, wanted) = codes(train), codes(val)
    singles = after.bincount(train.weight, size) + 0.5
    unigram = (singles / singles.sum())[wanted]
    pairs, which = torch.cat([before * size + after, context * size + wanted]).unique(
        return_inverse=True
    )
    counts = which[: len(after)].bincount(train.weight, len(pairs)).double()
    totals = (pairs // size).bincount(counts, size + 1)[context]
    kinds = (pairs // size).bincount((counts > 0).double(), size + 1)[context].clamp_min(1)
    bigram = (counts[which[len(after) :]] + kinds * unigram) / (totals + kinds)
    return min(val.mean(-chances.log()) for chances in (unigram, bigram))

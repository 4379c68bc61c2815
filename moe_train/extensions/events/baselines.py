"""Predictors that know only the last value that the model saw of a column, or nothing."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train.extensions.events.targets import Target
from moe_train.records import Batch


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


def baseline_metrics(
    targets: list[Target], train: Iterable[Batch], val: Iterable[Batch]
) -> dict[str, float]:
    """Return the baselines' losses, on the windows as the model gets them."""
    metrics = {"val/baseline_loss": 0.0}
    gathered = _gather(targets, train), _gather(targets, val)
    for target, fitted, held in zip(targets, *gathered, strict=True):
        column = target.column
        if column.kind == "real":
            loss = real_baseline(fitted, held)
        else:
            loss = category_baseline(fitted, held, len(column.spellings))
        metrics[f"val/baseline_loss_{column.name}"] = loss
        metrics["val/baseline_loss"] += target.weight * loss
    return metrics


def _gather(targets: list[Target], batches: Iterable[Batch]) -> Iterator[Cases]:
    by_batch = (list(_cases_in(targets, batch)) for batch in batches)
    return map(Cases.joined, zip(*by_batch, strict=True))


def _cases_in(targets: list[Target], batch: Batch) -> Iterator[Cases]:
    seen = batch.features["events"]
    if "masked" in batch.features:  # the event before, unless that is hidden too
        seen = seen.where(~batch.features["masked"][..., None], math.nan)
        seen = pad(seen[:, :-1], (0, 0, 1, 0), value=math.nan)
    for number, target in enumerate(targets):
        wanted, weight = (batch.answers[key][..., number] for key in ("wanted", "weights"))
        last = seen[..., target.place] if target.place < seen.shape[2] else wanted * math.nan
        yield Cases(*(field[weight > 0] for field in (last, wanted, weight)))


def real_baseline(train: Cases, val: Cases) -> float:
    """Return the squared error of the better of the training mean and the last value."""
    mean = train.wanted.mean().nan_to_num().item()
    return min(val.mean((guess - val.wanted) ** 2) for guess in (mean, val.last.nan_to_num(mean)))


def category_baseline(train: Cases, val: Cases, size: int) -> float:
    """Return the cross-entropy of the better of a unigram and a Witten-Bell bigram."""

    def codes(cases: Cases) -> tuple[Tensor, Tensor]:
        return cases.last.nan_to_num(size).long(), cases.wanted.long()

    (before, after) = codes(train)
    (context, wanted) = codes(val)
    singles = after.bincount(train.weight, size) + 0.5
    unigram = (singles / singles.sum())[wanted]
    both = torch.cat([before * size + after, context * size + wanted])
    pairs, which = both.unique(return_inverse=True)
    counts = which[: len(after)].bincount(train.weight, len(pairs)).double()
    totals = (pairs // size).bincount(counts, size + 1)[context]
    kinds = (pairs // size).bincount((counts > 0).double(), size + 1)[context].clamp_min(1)
    bigram = (counts[which[len(after) :]] + kinds * unigram) / (totals + kinds)
    return min(val.mean(-chances.log()) for chances in (unigram, bigram))

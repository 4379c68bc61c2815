"""The core of an objective: prepare, count, sum. `roles.py` has what it may also do."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.models.isolation import Most, check_apart, isolated
from moe_train.models.readout import whole_logits
from moe_train.records import IGNORE, NOTHING, Batch, Penalty
from moe_train.seeds import derive_seed

# Sums that add up over batches and ranks. Every batch of a run gives the same keys and shapes.
Tallies = Mapping[str, Tensor]


class Outcome(NamedTuple):
    loss: Tensor  # a sum, or one for each part of the loss
    tallies: Tallies = NOTHING
    penalties: tuple[Penalty, ...] = ()


def mean_loss(sums: Tensor, counts: Tensor) -> Tensor:
    """Divide each part by its count, which is that of the whole global batch, and add them up."""
    return (sums / counts.where(counts > 0, 1).to(sums.dtype)).sum()


class Objective:
    """What a model learns from a batch. One object serves a whole run, on each rank."""

    is_tokenwise = False  # whether `count` and `loss` add up over any parts of the sequences

    def __init__(self, config: Config, backbone: PreTrainedConfig) -> None:
        self.config = config
        self.backbone = backbone
        self.step = 0  # which it also is outside training
        self.steps = 1

    def prepare(self, batch: Batch) -> Batch:
        """Return a packed batch, as the model is to see it and be scored on it."""
        return batch

    def prepare_apart(self, model: Any, batches: list[Batch], most: Most) -> list[Batch]:
        """Prepare a step's batches, after any regrouping that keeps their documents apart.

        In this order, whatever `prepare` puts into one batch stays in it.
        """
        apart = isolated(model, batches, most, self.config.data.pairs)
        prepared = list(map(self.prepare, apart))
        check_apart(model, prepared)
        return prepared

    def count(self, batch: Batch) -> Tensor:
        """Count the terms in a prepared batch's loss. They are known before any forward pass."""
        return (batch.targets != IGNORE).sum()

    def loss(self, model: Any, batch: Batch) -> Tensor | tuple[Tensor, Tallies] | Outcome:
        """Return the sum of those terms, alone or with tallies.

        It runs inside the engine's forward.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss")

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        """Return metrics from the totals over all batches and ranks.

        The prefix is `train` or `val`.
        """
        return {
            f"{prefix}/{name}": mean_loss(total, count).item() for name, total in tallies.items()
        }

    def logits(self, model: Any, batch: Batch) -> Tensor:
        """Return [R, L, vocabulary] in fp32, of any causal LM, with packed documents kept apart."""
        return whole_logits(model, batch).float()

    def generators(self, batch: Batch, purpose: str) -> list[np.random.Generator]:
        """Return one for each sequence, however a step is split.

        A validation's ignore the run's seed.
        """
        seed = self.config.run.seed if self.step else 0
        seeds = (derive_seed(seed, purpose, self.step, key) for key in batch.keys.tolist())
        return list(map(np.random.default_rng, seeds))

    def progress(self, steps: int) -> float:
        """Return the share of a run's first steps that is done, which is 1 outside training."""
        return min(1, self.step / steps) if self.step and steps else 1

    @contextmanager
    def at(self, step: int, steps: int) -> Iterator[None]:
        before = (self.step, self.steps)
        self.step = step
        self.steps = steps
        try:
            yield
        finally:
            self.step, self.steps = before


def outcome_of(objective: Objective, model: Any, batch: Batch) -> Outcome:
    result = objective.loss(model, batch)
    loss, tallies, *penalties = (result, NOTHING) if isinstance(result, Tensor) else result
    if not isinstance(count := objective.count(batch), Tensor):
        raise UserError(f"the count of {type(objective).__name__} must be a tensor")
    if loss.shape != (shape := count.shape):
        raise UserError(
            f"the loss of {type(objective).__name__} has the shape {list(loss.shape)}, and its "
            f"count {list(shape)}; return the sum of the terms"
        )
    if "loss" in tallies:
        raise UserError(f"{type(objective).__name__} has a tally named loss; rename it")
    tensors = {name: torch.as_tensor(tallies[name], device=loss.device) for name in sorted(tallies)}
    return Outcome(loss, tensors, *penalties)

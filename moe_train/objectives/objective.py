"""What every objective gives a step and a validation."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.schema import Config
from moe_train.data.sampler import spaced_batches
from moe_train.data.store import Store
from moe_train.data.tokenizer import boundary_ids, encode
from moe_train.errors import UserError
from moe_train.models.generation import Sampling, extend_causally
from moe_train.records import IGNORE, NOTHING, Batch
from moe_train.seeds import derive_seed

_CHECKED_ROWS = 2**16

# Sums that add up over batches and ranks. Every batch of a run gives the same keys and shapes.
Tallies = Mapping[str, Tensor]


class Penalty(NamedTuple):
    name: str
    value: Tensor  # summed over the batch's tokens
    weight: Tensor | float


class Outcome(NamedTuple):
    loss: Tensor  # a sum, or one for each part of the loss
    tallies: Tallies = NOTHING
    penalties: tuple[Penalty, ...] = ()


def mean_loss(sums: Tensor, counts: Tensor) -> Tensor:
    """Each part over its own count, which is that of the whole global batch."""
    return (sums / counts.where(counts > 0, 1).to(sums.dtype)).sum()


@dataclass(frozen=True)
class Objective:
    """At one step. `run`, `assess` and `study` are called inside the engine's forward."""

    config: Config
    backbone: PreTrainedConfig
    step: int = 0  # outside training
    steps: int = 1

    has_perplexity: ClassVar[bool] = True
    has_study: ClassVar[bool] = False
    writes_in_windows: ClassVar[bool] = False  # so that a text may be longer than a row

    @property
    def scores_all_text(self) -> bool:
        """Whether its loss is the length of a code for the text."""
        return False

    @property
    def cannot_write(self) -> str | None:
        """Why it has no `extend`."""
        return None

    @property
    def chance(self) -> float:
        """The loss of a model that knows nothing."""
        return math.log(self.backbone.get_text_config().vocab_size)

    @property
    def steady_from(self) -> int:
        """The step from which the task gets no harder."""
        return 0

    def check(self, part: str, stores: Collection[Store]) -> None:
        """Refuse data of which it would score nothing, since that would show as a loss of 0."""
        counts = torch.zeros(())
        for batch in spaced_batches(stores, self.config.data.seq_len, _CHECKED_ROWS):
            counts = counts + self.count(self.prepare(batch))
            if counts.all():
                return
        name, lacking = self.config.objective.name, self._why_unscored(int(counts.argmin()))
        raise UserError(f"the {part} data gives objective.name={name} {lacking}")

    def _why_unscored(self, part: int) -> str:
        return "no token to score; add text"

    def prepare(self, batch: Batch) -> Batch:
        """A packed batch, as the model is to see it and be scored on it."""
        return batch

    def count(self, batch: Batch) -> Tensor:
        """What `run`'s loss is to be divided by. Known before any forward pass."""
        return (batch.targets != IGNORE).sum()

    def run(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        """On a prepared batch."""
        raise NotImplementedError

    def assess(self, model: PreTrainedModel, batch: Batch) -> Tallies:
        """What a validation adds to `run`'s tallies, from the batch as it was packed."""
        return {}

    def metrics(self, prefix: str, tallies: Tallies) -> dict[str, float]:
        """From the totals. The prefix is `train` or `val`."""
        return {}

    def study(self, model: PreTrainedModel, sample: Batch) -> dict[str, float]:
        """Metrics that are no sums, from a few validation rows that every rank has."""
        return {}

    def baselines(self, train: Iterable[Store], val: Iterable[Store]) -> dict[str, float]:
        """Validation metrics that no model has a part in."""
        return {}

    def extend(self, model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
        """The prompt and more, drawn with torch's generator."""
        return extend_causally(model, prompt, sampling)

    def ids_of(self, tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
        return [boundary_ids(tokenizer)[0], *encode(tokenizer, [prompt])[0]]

    def text_of(self, tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    def write(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prompt: list[int],
        sampling: Sampling,
    ) -> str:
        """The text that follows the prompt."""
        with (
            torch.random.fork_rng([sampling.device] if sampling.device.type == "cuda" else []),
            torch.no_grad(),
        ):
            torch.manual_seed(sampling.seed)
            extended = self.extend(model, prompt, sampling)
        # Decoded together, since a tokenizer may drop the space that begins a text.
        return self.text_of(tokenizer, extended)[len(self.text_of(tokenizer, prompt)) :]

    def generators(self, batch: Batch, purpose: str) -> list[np.random.Generator]:
        """One for each row, the same on every layout. A validation's ignore the run's seed."""
        seed = self.config.run.seed if self.step else 0
        return [
            np.random.default_rng(derive_seed(seed, purpose, self.step, key))
            for key in batch.keys.tolist()
        ]

"""What the objectives that corrupt a row of tokens and restore it have in common."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.data.chat.store import ChatStore
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.models.readout import loss_and_guesses
from moe_train.objectives.objective import Objective, Outcome, Tallies
from moe_train.records import IGNORE, Batch


class Alphabet:
    """What a corrupted sequence may hold."""

    pure_noise = 1.0  # the noise level that leaves nothing of it

    def __init__(self, size: int) -> None:
        self.size = size

    def content(self, batch: Batch) -> Tensor:
        """Return the positions that may be corrupted."""
        return batch.valid

    def bounds(self, first_token: int) -> tuple[int, int]:
        """Return the ids that may stand there: from, and up to."""
        return 0, self.size


class Restoring(Objective):
    scores_all_text = False
    alphabet_kind = Alphabet

    @cached_property
    def alphabet(self) -> Alphabet:
        return self.alphabet_kind(self.backbone.vocab_size)

    def check_data(self, part: str, stores: Collection[Store]) -> None:
        if any(isinstance(store, ChatStore) for store in stores):
            raise UserError(
                f"objective.name={self.config.objective.name} takes plain text, but the data has "
                "conversations or rows of input_ids"
            )

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        loss, _, guesses = loss_and_guesses(model, batch)
        return Outcome(loss, self.tally(batch, guesses))

    def tally(self, batch: Batch, guesses: Tensor) -> Tallies:
        scored = batch.targets != IGNORE
        right = guesses == batch.targets
        return {"scored": scored.sum(), "accuracy": right.sum()}

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        scored = tallies["scored"]
        keys = [key for key in ("accuracy", "copy_accuracy") if key in tallies]
        return {f"{prefix}/{key}": (tallies[key] / scored).item() for key in keys if scored}

    def random_tokens(self, batch: Batch) -> Tensor:
        rows = zip(self.generators(batch, "tokens"), batch.input_ids[:, 0].tolist(), strict=True)
        length = batch.valid.shape[1]
        drawn = [rng.integers(*self.alphabet.bounds(first), length) for rng, first in rows]
        return torch.from_numpy(np.stack(drawn)).to(batch.valid.device)

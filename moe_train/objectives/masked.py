"""Predicts covered spans from all the rest of their document."""

from moe_train.objectives.restoration import Restoring
from moe_train.objectives.spans import cover
from moe_train.records import IGNORE, Batch


class Masked(Restoring):
    cannot_write = "a masked model fills gaps and continues no text; train with causal or denoise"

    def prepare(self, batch: Batch) -> Batch:
        content = self.alphabet.content(batch)
        generators = self.generators(batch, "spans")
        covered, masked, randomised = cover(content, generators, self.config.objective)
        shown = self.random_tokens(batch).where(randomised, batch.input_ids).where(~masked, 0)
        targets = batch.input_ids.where(covered, IGNORE)
        return batch._replace(input_ids=shown, targets=targets, features={"masked": masked})

"""Restores every position of a row, given a noisy copy and the level of its noise.

The level is a token's chance to be drawn anew, times the alphabet's `pure_noise`.
"""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_train.models.generation import Sampling, draw
from moe_train.objectives.objective import Tallies
from moe_train.objectives.restoration import Restoring
from moe_train.objectives.writer import WindowWriter
from moe_train.records import IGNORE, Batch


class Denoise(Restoring, WindowWriter):
    @property
    def steady_from(self) -> int:
        return self.config.objective.curriculum_steps

    @property
    def highest_level(self) -> float:
        settings = self.config.objective
        done = self.progress(settings.curriculum_steps)
        return done * (settings.max_noise or self.alphabet.pure_noise)

    def prepare(self, batch: Batch) -> Batch:
        drawn = [rng.random(1 + batch.valid.shape[1]) for rng in self.generators(batch, "noise")]
        chances = torch.from_numpy(np.stack(drawn)).to(batch.valid.device)
        content = self.alphabet.content(batch)
        level = self.highest_level * chances[:, 0]
        replaced = content & (chances[:, 1:] < level[:, None] / self.alphabet.pure_noise)
        return batch._replace(
            input_ids=self.random_tokens(batch).where(replaced, batch.input_ids),
            targets=batch.input_ids.where(content, IGNORE),
            features={"noise_level": level.float()},
        )

    def tally(self, batch: Batch, guesses: Tensor) -> Tallies:
        copied = (batch.input_ids == batch.targets).sum()
        return {**super().tally(batch, guesses), "copy_accuracy": copied}

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        noise = {"train/max_noise": self.highest_level} if self.step else {}
        return super().metrics(prefix, tallies, count) | noise

    def extend(self, model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
        """Extend a row at a time, of which the text so far takes at most half."""
        ids = list(prompt)
        length = self.config.data.seq_len
        while (left := len(prompt) + sampling.max_new_tokens - len(ids)) > 0:
            context = ids[-(length // 2) :]
            ids += self.fill(model, context, min(left, length - len(context)), sampling)
        return ids

    def fill(
        self, model: PreTrainedModel, context: list[int], count: int, sampling: Sampling
    ) -> list[int]:
        """Draw tokens from pure noise.

        Each round restores them, and then adds less noise than before.
        """
        rounds = self.config.objective.rounds
        device = sampling.device
        alphabet = self.alphabet.bounds(context[0])
        known = torch.tensor(context, device=device)
        tokens = torch.randint(*alphabet, (count,), device=device)
        for left in range(rounds, 0, -1):
            level = self.highest_level * left / rounds
            anew = torch.rand(count, device=device) < level / self.alphabet.pure_noise
            row = torch.cat([known, torch.randint_like(tokens, *alphabet).where(anew, tokens)])
            told = torch.tensor([level], device=device)
            logits = model(input_ids=row[None], noise_level=told).logits
            tokens = draw(logits[0, len(context) :], alphabet, sampling)
        return tokens.tolist()

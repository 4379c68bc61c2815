"""Shows each row of bits in one of its two views, under any objective for tokens."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.data.packing import single_documents
from moe_train.data.store import Store
from moe_train.extensions.bits import codec
from moe_train.extensions.bits.codec import BYTE, COMPRESSED, RAW, bits_in, in_view
from moe_train.extensions.bits.store import BitStore
from moe_train.models.generation import Sampling, draw
from moe_train.models.readout import loss_and_guesses
from moe_train.objectives.denoise import Denoise
from moe_train.objectives.masked import Masked
from moe_train.objectives.objective import Objective, Outcome, Tallies
from moe_train.objectives.restoration import Alphabet
from moe_train.objectives.writer import WindowWriter
from moe_train.records import IGNORE, Batch

logger = logging.getLogger(__name__)


class _ViewAlphabet(Alphabet):
    pure_noise = 0.5  # a bit's chance to flip

    def content(self, batch: Batch) -> Tensor:
        return batch.valid & (batch.position_ids > 0)  # not the token that names the view

    def bounds(self, first_token: int) -> tuple[int, int]:
        return codec.ALPHABETS.get(first_token, (0, self.size))


class _Views(Objective):
    """Goes before an objective for tokens, in a class's bases."""

    scores_all_text: bool
    tally: Callable[[Batch, Tensor], Tallies]

    @property
    def steady_from(self) -> int:
        return max(getattr(super(), "steady_from", 0), self.config.data.bits.compress_warmup)

    @property
    def compress_prob(self) -> float:
        settings = self.config.data.bits
        done = self.progress(settings.compress_warmup)
        return settings.compress_prob * (1 - math.cos(math.pi * done)) / 2

    def prepare(self, batch: Batch, other_view: bool = False) -> Batch:
        lengths = batch.valid.sum(1)
        rows = []
        generators = self.generators(batch, "view")
        given = batch.input_ids.cpu().numpy()
        for ids, length, rng in zip(given, lengths.tolist(), generators, strict=True):
            compressed = (rng.random() < self.compress_prob) != other_view
            rows.append(in_view(ids[1:length], COMPRESSED if compressed else RAW)[:length])
        prepared = super().prepare(single_documents(rows, batch))
        return prepared._replace(answers={"bits": (lengths - 1).clamp_min(0)})

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        loss, losses, guesses = loss_and_guesses(model, batch)
        by_row = {
            "loss": losses.double().sum(1),
            "scored": (batch.targets != IGNORE).sum(1),
            "right": (guesses == batch.targets).sum(1),
            "tokens": (batch.valid.sum(1) - 1).clamp_min(0),
            "bits": batch.answers["bits"],
        }
        tallies: dict[str, Tensor] = {
            f"{key}_{name}": (values * (batch.input_ids[:, 0] == view)).sum()
            for view, name in codec.VIEWS.items()
            for key, values in by_row.items()
        }
        return Outcome(loss, {**tallies, **self.tally(batch, guesses)})

    def assess(self, model: PreTrainedModel, batch: Batch) -> Tallies:
        """Score the other view too, so that each is judged on every row."""
        if self.compress_prob in (0, 1):
            return {}
        return self.loss(model, self.prepare(batch, other_view=True)).tallies

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        metrics = super().metrics(prefix, tallies, count) if "scored" in tallies else {}
        total = {key: value.item() for key, value in tallies.items()}
        for name in (name for name in codec.VIEWS.values() if total[f"scored_{name}"]):
            loss, scored, bits = (total[f"{key}_{name}"] for key in ("loss", "scored", "bits"))
            metrics[f"{prefix}/loss_{name}"] = loss / scored
            metrics[f"{prefix}/accuracy_{name}"] = total[f"right_{name}"] / scored
            if self.scores_all_text:
                metrics[f"{prefix}/bits_per_byte_{name}"] = loss / math.log(2) / (bits / BYTE)
            if name == "compressed":
                metrics[f"{prefix}/compression_ratio"] = bits / total["tokens_compressed"]
        return metrics | ({"train/compress_prob": self.compress_prob} if self.step else {})


class MaskedBits(_Views, Masked):
    alphabet_kind = _ViewAlphabet


class _WritingBits(_Views, WindowWriter):
    fill: Callable[[PreTrainedModel, list[int], int, Sampling], list[int]]

    def ids_of(
        self, tokenizer: PreTrainedTokenizerBase, text: str, keep_special: bool = False
    ) -> list[int]:
        ids: list[int] = in_view(codec.to_bits(text.encode()), RAW).tolist()
        return ids

    def text_of(self, tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
        data, errors = codec.from_bits(bits_in(np.array(ids)))
        if errors:
            message = "%d of %d bytes have a parity error; the first is byte %d"
            logger.warning(message, len(errors), len(data), errors[0])
        return data.decode(errors="replace")

    def extend(self, model: PreTrainedModel, prompt: list[int], sampling: Sampling) -> list[int]:
        """Add `max_new_tokens` bits, in a window that moves a byte at a time."""
        view = COMPRESSED if self.compress_prob == 1 else RAW
        bits = bits_in(np.array(prompt))
        size = (self.config.data.seq_len - 1) // BYTE
        wanted = len(bits) + sampling.max_new_tokens
        while len(bits) < wanted:
            context = in_view(bits[BYTE * max(0, len(bits) // BYTE - self._kept(size)) :], view)
            count = max(1, 1 + BYTE * size - len(context))
            new = self.fill(model, context.tolist(), count, sampling)
            bits = np.append(bits, bits_in(np.array(new)))
        ids: list[int] = in_view(bits[:wanted], RAW).tolist()
        return ids

    def _kept(self, size: int) -> int:
        """Return how many bytes of a window of that size are context."""
        return size // 2


class DenoisingBits(_WritingBits, Denoise):
    alphabet_kind = _ViewAlphabet


class CausalBits(_WritingBits):
    scores_all_text = True

    def baselines(self, train: Iterable[Store], val: Iterable[Store]) -> dict[str, float]:
        """Return the order-0 entropy of the validation bytes."""
        counts = torch.zeros(256, dtype=torch.float64)
        for data in (store.data for store in val if isinstance(store, BitStore)):
            for start in range(0, len(data), 2**20):
                counts += torch.from_numpy(np.bincount(data[start : start + 2**20], minlength=256))
        nats = torch.special.entr(counts / counts.sum()).sum().item()
        return {"val/baseline_bits_per_byte": nats / math.log(2)}

    def tally(self, batch: Batch, guesses: Tensor) -> Tallies:
        return {}

    def _kept(self, size: int) -> int:
        return size - 1

    def fill(self, model: Any, context: list[int], count: int, sampling: Sampling) -> list[int]:
        """Draw one token, whatever the count."""
        ids = torch.tensor([context], device=sampling.device)
        logits = model(input_ids=ids, use_cache=False).logits
        return draw(logits[0, -1:], codec.ALPHABETS[context[0]], sampling).tolist()

"""Reads prompts into a cache, those of similar lengths together."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch import Tensor
from transformers import Cache

from moe_train.sampling.forward import Forward, Output, upload
from moe_train.sampling.records import Prompt, Sample, joined

_READ_AHEAD = 4  # prompts for each slot
_FREE_PADDING = 64  # tokens, which cost less than another pass over the weights


@dataclass
class Prefilled:
    """The cache of some prompts, and those of their samples that have yet to join a batch."""

    cache: Cache | None
    columns: int  # the length of the longest prompt, to which the others are padded
    samples: dict[Sample, int]  # each with its prompt's row in the cache

    def take(self, count: int) -> tuple[list[int], list[Sample]]:
        """Remove the first samples, and return their rows and them."""
        taken = list(islice(self.samples, count))
        return [self.samples.pop(sample) for sample in taken], taken


class Waiting:
    """The prompts that have not been read yet. Only a few batches of them are held at once."""

    def __init__(self, prompts: Iterable[Prompt], slots: int, tokens: int, padding: float) -> None:
        """A group is one prompt, or has at most that many samples, tokens and share of padding."""
        self._coming = iter(prompts)
        self._held: list[Prompt] = []
        self._slots = slots
        self._tokens = tokens
        self._padding = padding

    def __bool__(self) -> bool:
        return bool(self._held)

    def read_ahead(self) -> None:
        self._held += islice(self._coming, _READ_AHEAD * self._slots - len(self._held))

    def take_group(self) -> list[Prompt]:
        """Remove and return the prompt that has waited longest, with those nearest in length."""
        lengths = [len(prompt.ids) for prompt in self._held]
        nearest = sorted(range(len(lengths)), key=lambda n: abs(lengths[n] - lengths[0]))
        chosen = nearest[:1]
        for number in nearest[1:]:
            if not self._go_together([self._held[n] for n in (*chosen, number)]):
                break
            chosen.append(number)
        group = [self._held[n] for n in chosen]
        for number in sorted(chosen, reverse=True):
            del self._held[number]
        return group

    def _go_together(self, group: list[Prompt]) -> bool:
        lengths = [len(prompt.ids) for prompt in group]
        tokens = len(group) * max(lengths)
        most_padding = max(_FREE_PADDING, tokens * self._padding) if self._padding else 0
        return (
            sum(prompt.samples for prompt in group) <= self._slots
            and tokens <= self._tokens
            and tokens - sum(lengths) <= most_padding
        )


def prefill(forward: Forward, group: list[Prompt], passes: int) -> Output:
    """Read prompts, padded on the left, in that many passes."""
    lengths = [len(prompt.ids) for prompt in group]
    columns = max(lengths)
    padded = [prompt.ids[:1] * (columns - len(prompt.ids)) + prompt.ids for prompt in group]
    ids = upload(padded, forward.device)
    positions, mask = padded_positions(lengths, columns, forward.device)
    cache = None
    routes = []
    for start, end in pairwise(columns * number // passes for number in range(passes + 1)):
        seen = None if mask is None else mask[:, :end]
        output = forward(ids[:, start:end], positions[:, start:end], cache, attention_mask=seen)
        cache = output.cache
        if output.routes:
            routes.append(output.routes)
    return Output(output.logits, cache, joined(routes, dim=1) if routes else None)


def padded_positions(
    lengths: list[int], columns: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Return [R, columns] positions of sequences padded on the left, and their mask if any is."""
    positions = upload(lengths, device)[:, None] + torch.arange(-columns, 0, device=device)
    mask = (positions >= 0).long() if min(lengths) < columns else None
    return positions.clamp_min(0), mask

"""The samples that are being decoded together: in slots where a model allows, or in a cohort."""

import copy
import sys
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from transformers import Cache

from moe_train.sampling.forward import Forward, Output, upload
from moe_train.sampling.prefill import Prefilled, padded_positions
from moe_train.sampling.records import Sample
from moe_train.sampling.replay import Replays
from moe_train.sampling.slot_attention import SlotAttention
from moe_train.sampling.slot_cache import SlotCache

_HEADROOM = 256  # tokens, by which sequences can grow before the cache must


class DecodingBatch(ABC):
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._rows: list[Sample | None] = []  # of the cache. None where a sample has ended

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample in self._rows if sample]

    @property
    def is_open(self) -> bool:
        """Whether further samples can join those that it has."""
        return True

    def drop(self, ended: set[Sample]) -> None:
        self._rows = [None if sample in ended else sample for sample in self._rows]

    def _rows_in_use(self) -> Tensor:
        return upload([n for n, sample in enumerate(self._rows) if sample], self._forward.device)

    @abstractmethod
    def add(self, prefilled: Prefilled, count: int) -> None:
        """Take over that many of the samples whose prompts have been read."""

    @abstractmethod
    def step(self, has_successors: bool) -> Output:
        """Read the newest token of each of `samples`, and return a row of the output for each.

        It `has_successors` if other samples are waiting to join.
        """


class SlotBatch(DecodingBatch):
    """Samples of any lengths. The cache grows and shrinks with them, through a few sizes."""

    def __init__(self, forward: Forward, most_slots: int, replays: Replays | None) -> None:
        super().__init__(forward)
        self._most_slots = most_slots
        self._replays = replays
        # How many times too wide it may be. Idle slots cost a GPU less than a new recording does.
        self._slack = 1 if forward.device.type == "cpu" else 3
        self._attention = SlotAttention(forward)
        self._cache: SlotCache | None = None
        self._capacity = 0  # tokens in a slot
        self._inputs = torch.empty(0)  # [2, slots, 1]: the tokens to read, and their positions

    def add(self, prefilled: Prefilled, count: int) -> None:
        rows, samples = prefilled.take(count)
        if self._cache is None:
            self._cache = SlotCache(prefilled.cache)
        self._fit(self._cache, [*self.samples, *samples], may_shrink=False)
        slots = [slot for slot, sample in enumerate(self._rows) if sample is None][:count]
        for slot, sample in zip(slots, samples, strict=True):
            self._rows[slot] = sample
        lengths = [sample.position for sample in samples]
        places = upload([slots, rows, lengths], self._forward.device)
        self._cache.fill(places[0], prefilled.cache, places[1], places[2])

    def step(self, has_successors: bool) -> Output:
        assert self._cache is not None
        self._fit(self._cache, self.samples, may_shrink=True)
        tokens = [sample.ids[-1] if sample else 0 for sample in self._rows]
        positions = [sample.position if sample else 0 for sample in self._rows]
        self._inputs.copy_(upload([tokens, positions], self._forward.device)[..., None])
        steps_left = max(sample.limit - len(sample.ids) for sample in self.samples) - 1
        if has_successors:
            steps_left = sys.maxsize
        output = self._replays.run(self._step, steps_left) if self._replays else self._step()
        return output if all(self._rows) else output.of_rows(self._rows_in_use())

    def _step(self) -> Output:
        """Run the model on static tensors, without a wait for the device."""
        assert self._cache is not None
        tokens, positions = self._inputs
        with self._attention.stepping(self._cache, positions[:, 0]) as inputs:
            return self._forward(tokens, positions, self._cache, **inputs)._replace(cache=None)

    def _fit(self, cache: SlotCache, samples: list[Sample], may_shrink: bool) -> None:
        """Resize the cache, if it is too small for these samples or much too large."""
        needed = 1 + max(sample.position for sample in samples)
        longest = max(sample.longest for sample in samples)
        capacity = rounded_up(min(longest, needed + _HEADROOM))
        slots = min(rounded_up(len(samples)), self._most_slots)
        is_small = len(self._rows) < slots or self._capacity < needed
        is_large = len(self._rows) > slots * self._slack or self._capacity > 2 * capacity
        if is_small or (is_large and may_shrink):
            if self._replays:
                self._replays.forget()
            cache.resize(self._rows_in_use(), slots, capacity)
            kept = self.samples
            self._rows = [*kept, *[None] * (slots - len(kept))]
            self._capacity = capacity
            self._inputs = torch.zeros(2, slots, 1, dtype=torch.int64, device=self._forward.device)


class Cohort(DecodingBatch):
    """Samples that were prefilled together, on the model's own cache. Others wait for their end."""

    _cache: Cache | None = None
    _columns = 0  # of each row's tokens so far, with its padding

    @property
    def is_open(self) -> bool:
        return not self.samples

    def add(self, prefilled: Prefilled, count: int) -> None:
        rows, samples = prefilled.take(count)
        self._rows = [*samples]
        self._columns = prefilled.columns
        self._cache = copy.deepcopy(prefilled.cache) if prefilled.samples else prefilled.cache
        self._select(upload(rows, self._forward.device))

    def step(self, has_successors: bool) -> Output:
        samples = self.samples
        if not all(self._rows):
            self._select(self._rows_in_use())
            self._rows = [*samples]
        self._columns += 1
        device = self._forward.device
        positions, mask = padded_positions([s.position + 1 for s in samples], self._columns, device)
        if self._cache is None:  # the model keeps none, and reads everything again
            ids = upload([sample.prompt.ids + sample.ids for sample in samples], device)
            return self._forward(ids, positions)
        ids = upload([sample.ids[-1:] for sample in samples], device)
        return self._forward(ids, positions[:, -1:], self._cache, attention_mask=mask)

    def _select(self, rows: Tensor) -> None:
        cache = self._cache
        if cache is None:
            return
        # A family with a cache class of its own may have taught it only the first of these.
        if "batch_select_indices" in vars(type(cache)):
            cache.batch_select_indices(rows)
        else:
            cache.reorder_cache(rows)


def rounded_up(size: int) -> int:
    """Return the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power

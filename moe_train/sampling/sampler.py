"""The batched sampler: it prefills prompts as places come free, and decodes their samples."""

import copy
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from enum import IntEnum

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.fields import listed
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.engines.distributed.capacity import room_for_a_copy
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.models.decoding import fused_projections
from moe_train.models.generation import Sampling
from moe_train.models.rope import has_rope, longest_sequence
from moe_train.models.route_reader import Choices
from moe_train.sampling.abilities import abilities_of
from moe_train.sampling.batches import Cohort, DecodingBatch, SlotBatch, rounded_up
from moe_train.sampling.draws import draw_next
from moe_train.sampling.forward import Forward, Output, upload
from moe_train.sampling.prefill import Prefilled, Waiting, prefill
from moe_train.sampling.records import Completion, End, Prompt, Sample
from moe_train.sampling.replay import Replays

OnToken = Callable[[int, int, int], None]  # takes the row, the sample's number and its new token

_CPU_SLOTS, _GPU_SLOTS = 64, 256
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 2048, 8192  # in one pass
# The most of a prefill that is padding. It saves a cohort steps too, and so is worth more there.
_SLOT_PADDING, _COHORT_PADDING = 1 / 16, 1 / 2
_FILLER_LENGTH = 2


@torch.no_grad()
def sample(
    model: PreTrainedModel,
    prompts: Iterable[Prompt],
    sampling: Sampling,
    *,
    slots: int | None = None,
    on_token: OnToken | None = None,
    ranks: Ranks | None = None,
) -> Generator[Completion, None, None]:
    """Yield each sample of each prompt as it ends. Prompts are read a few batches ahead.

    A sample depends on the seed, its row and its number. Its batch changes only how its logits are
    rounded. Torch's generators are left alone.

    Args:
        model: in evaluation mode. Iterate inside any autocast that it needs.
        slots: the most samples to decode at once. By default it suits the device. There are fewer
            while their cache could outgrow its share of the free memory.
        ranks: an engine's `lockstep`. Each must then iterate, over any prompts or none. One that
            meets a `UserError`, or stops early, first serves the others until they are done.
    """
    if model.training:
        raise ValueError("sampling needs a model in evaluation mode; call model.eval()")
    checked = (check_prompt(model.config, prompt) for prompt in prompts)
    with fused_projections(model):
        scheduler = _Scheduler(model, checked, sampling, slots, on_token, ranks)
        try:
            yield from scheduler.run()
        except (UserError, GeneratorExit):
            scheduler.serve_other_ranks()
            raise


def check_prompt(config: PreTrainedConfig, prompt: Prompt) -> Prompt:
    """Return a prompt that the model can continue, and refuse any other."""
    longest = longest_sequence(config)
    if not prompt.ids:
        raise UserError("the prompt has no tokens; give it some text")
    if longest and len(prompt.ids) > longest:
        raise UserError(
            f"the prompt has {len(prompt.ids):,} tokens, but the model's "
            f"context holds {longest:,}; shorten the prompt"
        )
    return prompt


def end_ids(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: bool
) -> tuple[int, ...]:
    """Return the tokens that end a text or, in a chat, also those that end an answer."""
    ends = [*listed(model.generation_config.eos_token_id)]
    if chat:
        ends += [tokenizer.eos_token_id, *ChatEncoder(tokenizer).stop_tokens()]
    return tuple(end for end in dict.fromkeys(ends) if end is not None)


class _Pass(IntEnum):
    """What to run next. Ranks run the highest that any wants: each gathers its own weights."""

    NONE = 0
    DECODE = 1
    PREFILL = 2


class _Scheduler:
    """A prompt is waiting, then prefilled, and then its samples are in the batch until they end."""

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: Iterable[Prompt],
        sampling: Sampling,
        slots: int | None,
        on_token: OnToken | None,
        ranks: Ranks | None,
    ) -> None:
        is_gpu = sampling.device.type == "cuda"
        self.sampling = sampling
        self.on_token = on_token
        self.run_model = Forward(model, sampling.device, sampling.routes)
        self.abilities = abilities_of(self.run_model)
        self.slots = slots or (_GPU_SLOTS if is_gpu else _CPU_SLOTS)
        self.prefill_tokens = _GPU_PREFILL_TOKENS if is_gpu else _CPU_PREFILL_TOKENS
        self.cache_bytes = _room_for_cache(sampling.device)
        # A table of positions has an end. RoPE goes on beyond it, as it does in transformers.
        self.last_position = None if has_rope(model) else longest_sequence(model.config)
        self.ranks = ranks or Ranks(sampling.device)
        self.filler_cache = self.run_model.on_filler(_FILLER_LENGTH).cache if ranks else None

        padding = _SLOT_PADDING if self.abilities.takes_slots else _COHORT_PADDING
        padding = padding if self.abilities.takes_padding else 0
        self.waiting = Waiting(prompts, self.slots, self.prefill_tokens, padding)
        self.prefilled: Prefilled | None = None
        self.batch: DecodingBatch = Cohort(self.run_model)
        if self.abilities.takes_slots:
            replays = None if ranks else Replays(model, sampling.device)
            self.batch = SlotBatch(self.run_model, self.slots, replays)

    def run(self) -> Iterator[Completion]:
        while next_pass := self.ranks.max(self._wanted_pass()):
            yield from self._prefill() if next_pass == _Pass.PREFILL else self._decode()
            self._admit()

    def serve_other_ranks(self) -> None:
        """Give up this rank's work, and take part in the others' passes until they are done."""
        self.waiting = Waiting([], self.slots, self.prefill_tokens, padding=0)
        self.prefilled = None
        self.batch = Cohort(self.run_model)
        for _ in self.run():
            pass

    def _wanted_pass(self) -> _Pass:
        self.waiting.read_ahead()
        has_room = self.batch.is_open and len(self.batch.samples) < self.slots
        if has_room and not self.prefilled and self.waiting:
            return _Pass.PREFILL
        return _Pass.DECODE if self.batch.samples else _Pass.NONE

    def _prefill(self) -> list[Completion]:
        """Read a group of prompts, each once. A rank with fewer passes to make reads fillers."""
        group = self.waiting.take_group() if not self.prefilled and self.waiting else []
        passes = 1 if group else 0
        if group and self.abilities.takes_parts:
            passes = math.ceil(len(group[0].ids) / self.prefill_tokens)
        most_passes = self.ranks.max(passes)
        output = prefill(self.run_model, group, passes) if group else None
        for _ in range(most_passes - passes):
            self.run_model.on_filler(_FILLER_LENGTH)
        return self._begin_samples(group, output) if output else []

    def _begin_samples(self, group: list[Prompt], output: Output) -> list[Completion]:
        """Draw each sample's first token, and keep the cache for those that go on."""
        rows = {
            Sample(prompt, number, self._limit(prompt)): row
            for row, prompt in enumerate(group)
            for number in range(prompt.samples)
        }
        samples = list(rows)
        if output.routes:
            routes = _to_host(output.routes)
            for sample, row in rows.items():
                sample.routes.append(_last_of(routes, row, len(sample.prompt.ids)))
        ended: dict[Sample, Completion] = {}
        for start in range(0, len(samples), self.slots):
            some = samples[start : start + self.slots]
            own_rows = upload([rows[sample] for sample in some], self.sampling.device)
            ended |= self._extend(some, output.logits[own_rows])
        if going_on := {sample: row for sample, row in rows.items() if sample not in ended}:
            columns = max(len(prompt.ids) for prompt in group)
            self.prefilled = Prefilled(output.cache, columns, going_on)
        return list(ended.values())

    def _limit(self, prompt: Prompt) -> int:
        limit = prompt.max_new_tokens or self.sampling.max_new_tokens
        if self.last_position is None:
            return limit
        return min(limit, self.last_position - len(prompt.ids) + 1)

    def _admit(self) -> None:
        """Move as many prefilled samples into the batch as it has slots and memory for."""
        if not self.prefilled or not self.batch.is_open:
            return
        present = self.batch.samples
        longest = max((sample.longest for sample in present), default=1)
        size = len(present)
        for sample in self.prefilled.samples:
            longest = max(longest, sample.longest)
            needed = rounded_up(size + 1) * self.abilities.cache_size.at(rounded_up(longest))
            if size == self.slots or (size and needed > self.cache_bytes):
                break
            size += 1
        if size > len(present):
            self.batch.add(self.prefilled, size - len(present))
        if not self.prefilled.samples:
            self.prefilled = None

    def _decode(self) -> list[Completion]:
        if not (samples := self.batch.samples):
            self.run_model.on_filler(1, _FILLER_LENGTH, copy.deepcopy(self.filler_cache))
            return []
        output = self.batch.step(has_successors=bool(self.prefilled or self.waiting))
        if output.routes:
            routes = _to_host(output.routes)
            for row, sample in enumerate(samples):
                sample.routes.append(_last_of(routes, row, 1))
        ended = self._extend(samples, output.logits)
        self.batch.drop(set(ended))
        return list(ended.values())

    def _extend(self, samples: list[Sample], logits: Tensor) -> dict[Sample, Completion]:
        """Give each sample its next token, and return the completions of those that end there."""
        ended = {}
        drawn = draw_next(samples, logits, self.sampling)
        for sample, (token, logprob) in zip(samples, drawn, strict=True):
            sample.ids.append(token)
            sample.logprobs.append(logprob)
            if self.on_token:
                self.on_token(sample.prompt.row, sample.number, token)
            if end := self._end_of(sample):
                ended[sample] = sample.completed(end, self.sampling.logprobs)
        return ended

    def _end_of(self, sample: Sample) -> End | None:
        stop = sample.prompt.stop
        if sample.ids[-1] in self.sampling.stop_ids:
            return "token"
        if stop and len(sample.ids) >= self.sampling.min_new_tokens and stop(sample.ids):
            return "stop"
        return "length" if len(sample.ids) >= sample.limit else None


def _to_host(routes: Choices) -> Choices:
    """Start a copy, which is whole once the tokens that are drawn next have been read."""
    return Choices(*(tensor.to("cpu", non_blocking=True, copy=True) for tensor in routes))


def _last_of(routes: Choices, row: int, count: int) -> Choices:
    return Choices(*(tensor[row, -count:] for tensor in routes))


def _room_for_cache(device: torch.device) -> float:
    """Return the cache's share of the free bytes. A CPU's also hold the pages of mapped weights."""
    if device.type != "cuda":
        return room_for_a_copy() / 4
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + unused) / 2

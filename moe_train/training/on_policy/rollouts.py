"""A sample that is trained on, and how such samples become micro-batches and checkpoint tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from moe_train.data.packing import as_batch
from moe_train.models.route_reader import NO_EXPERT
from moe_train.records import IGNORE, Batch
from moe_train.sampling.records import Completion

_SMALLEST_SPREAD = 1e-4


class Rollout(NamedTuple):
    """A prompt of P tokens with a completion of C, whose last token the model has not read."""

    ids: Tensor  # [P + C]
    sampled_logprobs: Tensor  # [C]
    old_logprobs: Tensor  # [C], as the trainer computed them before it learnt from this
    routes: Tensor  # [P + C - 1, M, K]. A dense model has no M
    advantage: Tensor  # []

    @classmethod
    def of(cls, prompt: list[int], completion: Completion) -> Self:
        """Take a completion that has its log-probabilities. It has no advantage yet."""
        ids = torch.tensor(prompt + completion.ids)
        logprobs = torch.tensor(completion.logprobs)
        routes = completion.routes.indices if completion.routes else torch.zeros(len(ids) - 1, 0, 0)
        return cls(ids, logprobs, logprobs.clone(), routes.to(torch.int16), torch.zeros(()))

    @property
    def completion_tokens(self) -> int:
        return len(self.sampled_logprobs)

    @property
    def scored(self) -> slice:
        """The positions that predict the completion."""
        return slice(len(self.ids) - 1 - self.completion_tokens, len(self.ids) - 1)


# By their numbers in the global batch, in order. The samples of one prompt follow each other.
Rollouts = dict[int, Rollout]


def advantages_of(rewards: Sequence[float | None], is_scaled: bool) -> list[float]:
    """Return how far each of a group's rewards is above their mean. A missing one is at it."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(given)
    spread = stdev(given) + _SMALLEST_SPREAD if is_scaled else 1
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def in_batches(rollouts: Rollouts, positions: int, with_old_logprobs: bool) -> Iterator[Batch]:
    """Yield the rollouts in order, in batches of at most that many positions, padding included."""
    taken: Rollouts = {}
    width = 0
    for number, rollout in rollouts.items():
        width = max(width, rollout.scored.stop)
        if taken and (len(taken) + 1) * width > positions:
            yield _batch_of(taken, with_old_logprobs)
            taken = {}
            width = rollout.scored.stop
        taken[number] = rollout
    if taken:
        yield _batch_of(taken, with_old_logprobs)


def idle_batch() -> Batch:
    """Return a batch of padding, for a rank that has less to learn from than another."""
    zeros = torch.zeros(1, 2, dtype=torch.int64)
    batch = as_batch({"input_ids": zeros, "attention_mask": zeros})
    counts = {name: zeros.new_zeros(1) for name in ("tokens", "sequences")}
    return batch._replace(answers={"advantages": torch.zeros(1), **counts})


def _batch_of(numbered: Rollouts, with_old_logprobs: bool) -> Batch:
    rollouts = list(numbered.values())

    def at_scored(values: Iterable[Tensor], elsewhere: int) -> Tensor:
        pairs = zip(values, rollouts, strict=True)
        rows = [pad(own, (rollout.scored.start, 0), value=elsewhere) for own, rollout in pairs]
        return pad_sequence(rows, True, elsewhere)

    inputs = [rollout.ids[:-1] for rollout in rollouts]
    mask = pad_sequence([torch.ones_like(ids) for ids in inputs], True)
    batch = as_batch({"input_ids": pad_sequence(inputs, True), "attention_mask": mask})
    targets = at_scored((rollout.ids[-rollout.completion_tokens :] for rollout in rollouts), IGNORE)
    answers = {
        "sampled_logprobs": at_scored((rollout.sampled_logprobs for rollout in rollouts), 0),
        "advantages": torch.stack([rollout.advantage for rollout in rollouts]),
        "tokens": torch.tensor([rollout.completion_tokens for rollout in rollouts]),
        "sequences": torch.ones(len(rollouts), dtype=torch.int64),
    }
    if with_old_logprobs:
        answers["old_logprobs"] = at_scored((rollout.old_logprobs for rollout in rollouts), 0)
    if rollouts[0].routes.numel():
        routes = [rollout.routes for rollout in rollouts]
        answers["sampled_routes"] = pad_sequence(routes, True, NO_EXPERT)
    return batch._replace(targets=targets, keys=torch.tensor(list(numbered)), answers=answers)


def as_tensors(rollouts: Rollouts) -> dict[str, Tensor]:
    return {
        f"{number}/{field}": tensor
        for number, rollout in rollouts.items()
        for field, tensor in rollout._asdict().items()
    }


def from_tensors(tensors: Mapping[str, Tensor], numbers: Iterable[int]) -> Rollouts:
    return {
        number: Rollout(*(tensors[f"{number}/{field}"] for field in Rollout._fields))
        for number in numbers
    }

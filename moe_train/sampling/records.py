"""What the sampler is given, what it gives back, and a sequence on its way between the two."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from moe_train.models.route_reader import Choices

# By one of `Sampling.stop_ids`, by the prompt's own test, or at the most tokens allowed.
End = Literal["token", "stop", "length"]


class Prompt(NamedTuple):
    row: int  # with the seed and a sample's number, it decides the draws
    ids: list[int]
    samples: int = 1
    max_new_tokens: int | None = None  # in place of `Sampling`'s
    stop: Callable[[list[int]], bool] | None = None  # whether a sample ends with these new ids


class Completion(NamedTuple):
    """One sample of one prompt.

    `logprobs` has one entry for each of `ids`. They are of the model's whole distribution at the
    temperature, or at 1 in greedy decoding: neither top-p nor `min_new_tokens` changes them.
    `routes` covers the tokens that the model has read: the prompt, and all new ones but the last.
    """

    row: int
    number: int  # among the prompt's samples
    ids: list[int]  # the new tokens, with the stop token if one ended them
    end: End
    logprobs: list[float] | None = None
    routes: Choices | None = None  # [tokens, MoE layers, K], on the host


@dataclass(eq=False)
class Sample:
    """A completion that is being written."""

    prompt: Prompt
    number: int
    limit: int  # on its new tokens
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[Choices] = field(default_factory=list)  # of the prompt, and then of each step

    @property
    def position(self) -> int:
        """The position of its newest token, which is also the number of tokens in its cache."""
        return len(self.prompt.ids) + len(self.ids) - 1

    @property
    def longest(self) -> int:
        """The most tokens that its cache may come to hold."""
        return len(self.prompt.ids) + self.limit - 1

    def completed(self, end: End, with_logprobs: bool) -> Completion:
        logprobs = self.logprobs if with_logprobs else None
        routes = joined(self.routes, dim=0) if self.routes else None
        return Completion(self.prompt.row, self.number, self.ids, end, logprobs, routes)


def joined(parts: list[Choices], dim: int) -> Choices:
    return Choices(*(torch.cat(tensors, dim) for tensors in zip(*parts, strict=True)))

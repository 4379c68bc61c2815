"""A router chooses experts and their weights."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from moe_train.config.routing import MoEConfig
from moe_train.records import Penalty, RoutingRecord
from moe_train.routing.balance import Routing
from moe_train.routing.context import Tokens
from moe_train.routing.noise import keyed_uniform
from moe_train.routing.quantiles import balancing_shift
from moe_train.routing.taps import Tap
from moe_train.routing.usage import Usage
from moe_train_kernels.linear_native import suits_trained, trained_linear


class Router(nn.Module):
    """Top-k routing on a softmax. A subclass overrides the stages in which it differs.

    Every stage computes in fp32, whatever the model's precision. Buffers are controller state:
    they stay in fp32, change only in `update`, and are saved with the model.
    """

    selection_bias: Tensor  # [E], added to the scores to choose experts but not to weight them
    previous_share: Tensor  # [E], of the choices in the last global batch
    noise_key: Tensor  # [1], only with noise
    steps: Tensor  # [1] applied so far, only with noise

    learns = True  # whether training moves its logits
    has_top_k = True  # whether `top_k` limits each token's experts, and is not just their mean
    has_bias = True  # whether `balance.bias_rate` has a selection bias to move
    uses_bias = True  # whether that has a say in its choices

    def __init__(self, hidden_size: int, config: MoEConfig) -> None:
        super().__init__()
        self.config, self.experts, self.top_k = config, config.experts, config.top_k
        self.weight = nn.Parameter(torch.empty(config.experts, hidden_size))
        self.register_buffer("selection_bias", torch.zeros(self.experts, dtype=torch.float32))
        self.register_buffer("previous_share", self.selection_bias + 1 / self.experts)
        self.logits_tap, self.choice_tap = Tap(), Tap()
        if config.noise:
            self._count_steps()

    def project(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        """[T, d] -> [T, E] logits."""
        weight = self.weight.float()
        multiply = trained_linear if suits_trained(hidden, weight) else linear
        return multiply(hidden, weight)

    def score(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each expert's score, and its probability. All are [T, E]."""
        probabilities = logits.softmax(1)
        return probabilities, probabilities

    def choose(self, scores: Tensor) -> Tensor:
        """[T, E] -> [T, K] distinct expert numbers, with E for an empty slot."""
        scores, runs = scores + self.selection_bias, self.config.selection_groups
        if runs > 1:  # a run is as good as its two best experts
            by_run = scores.unflatten(1, (runs, -1))
            merit = by_run.topk(min(2, self.experts // runs)).values.sum(2)
            best = merit.topk(self.config.top_groups).indices
            barred = torch.full_like(merit, -math.inf).scatter_(1, best, 0)
            scores = (by_run + barred[..., None]).flatten(1)
        return scores.topk(self.top_k).indices

    def weigh(self, scores: Tensor) -> Tensor:
        """The chosen experts' scores, 0 in an empty slot -> their weights. Both are [T, K]."""
        if self.config.normalize and self.top_k > 1:  # a lone 1 would pass no gradient back
            return scores / scores.sum(1, keepdim=True).clamp_min(1e-20)
        return scores

    def forward(self, hidden: Tensor, tokens: Tokens) -> RoutingRecord:
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.logits_tap(self.project(hidden.float(), tokens), tokens)
            scores, probabilities = self.score(logits)
            if self.config.noise and self.training and tokens.first_row is not None:
                left = (1 - self.steps / self.config.noise_steps).clamp_min(0)
                noise = torch.special.ndtri(self._uniform(tokens))
                scores = self.score(logits + self.config.noise * left * noise)[0]
            indices = self._tapped_choice(scores.detach(), tokens)
            weights = self.weigh(pad(scores, (0, 1)).gather(1, indices))
        return RoutingRecord(indices, weights * self.config.scale, logits, probabilities)

    def update(self, usage: Usage, bias_rate: float) -> None:
        """Move the controller state, after an applied step. `usage` is the global batch's."""
        total = usage.chosen.sum()
        bias_rate *= self.uses_bias
        if bias_rate and usage.margins.numel():
            self._bias().add_(bias_rate * balancing_shift(usage.margins, usage.chosen))
        elif bias_rate:  # in whole numbers, so that an expert exactly at the mean is left alone
            self._bias().add_(bias_rate * (total - self.experts * usage.chosen).sign())
        self.previous_share.copy_((usage.chosen / total).where(total > 0, self.previous_share))
        if self.config.noise:
            self.steps += 1

    def biased_scores(self, logits: Tensor) -> Tensor:
        """[T, E], by which experts are ranked when there is no noise."""
        return self.score(logits)[0] + self._bias()

    def penalties(self, routing: Routing) -> list[Penalty]:
        """Auxiliary losses that this router needs, beside those of the `balance` section."""
        return []

    def _tapped_choice(self, scores: Tensor, tokens: Tokens) -> Tensor:
        return self.choice_tap(self.choose(scores), scores, tokens)

    def _bias(self) -> Tensor:
        return self.selection_bias

    def _count_steps(self) -> None:
        self.register_buffer("noise_key", torch.randint(2**31, (1,)))
        self.register_buffer("steps", torch.zeros(1, dtype=torch.int64))

    def _uniform(self, tokens: Tokens) -> Tensor:
        """[T, E], a function of the run's seed, the router, the step, the pass and the token."""
        keys = self.noise_key, self.steps, tokens.depth, tokens.numbers() >> 32, tokens.columns
        return keyed_uniform(self.experts, *keys)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the buffers in fp32 through `model.to(dtype)`: in bf16, 1 + 0.001 is 1."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in self.named_buffers(recurse=False):
            if buffer.dtype != before[name].dtype:
                setattr(self, name, before[name].to(buffer.device))
        return self

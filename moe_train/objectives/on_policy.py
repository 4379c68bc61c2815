"""What the objectives share that learn from the model's own samples.

A batch has one prompt and its completion in each of R sequences of L positions. Only the completion
has targets. `training/on_policy` makes the batches, with these `answers`:

    sampled_logprobs  [R, L]        that the sampler gave each target
    sampled_routes    [R, L, M, K]  the experts that it chose, if the model has any
    old_logprobs      [R, L]        that the first update on these samples gave each target
    advantages        [R]
    tokens, sequences [R]           that it counts for in the loss's denominator

A validation's batches have none.
"""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_train.config.schema import Config
from moe_train.models.readout import Logits
from moe_train.models.route_reader import RouteReader
from moe_train.models.shared_prefixes import share_prefixes
from moe_train.objectives.comparing import Comparing
from moe_train.objectives.objective import Tallies
from moe_train.records import IGNORE, Batch


class OnPolicy(Comparing):
    """Replays the sampler's routes, and measures how far the two passes disagree."""

    # The metrics that are one tally over another. One whose count is 0 is left out.
    ratios: ClassVar[dict[str, tuple[str, str]]] = {
        "rl/mismatch_kl": ("mismatch_kl", "sampled_tokens"),
        "rl/route_mismatch": ("other_routes", "routes"),
    }

    def __init__(self, config: Config, backbone: PreTrainedConfig) -> None:
        super().__init__(config, backbone)
        # The keys [R] and the log-probabilities [R, L] of each batch, until the step has ended.
        self.scored: list[tuple[Tensor, Tensor]] = []

    def prepare(self, batch: Batch) -> Batch:
        if self.config.objective.replay:
            batch = batch._replace(routes=batch.answers.get("sampled_routes"))
        return batch if self.trained is None else share_prefixes(self.trained, batch)

    def policy_logits(
        self, model: PreTrainedModel, batch: Batch, tokens: Tensor | slice
    ) -> tuple[Logits, Tallies]:
        """Run the model, and count the decisions in which it left the sampler's experts."""
        forward = partial(Logits.of, model, batch, tokens)
        sampled = batch.answers.get("sampled_routes")
        if sampled is None:
            nothing = batch.keys.new_zeros(())
            return forward(), {"routes": nothing, "other_routes": nothing}
        logits, choices = RouteReader(model).read(forward)
        taken = choices.indices.view_as(sampled)
        differs = (taken.sort().values != sampled.sort().values).any(3)  # [R, L, M]
        is_valid = batch.valid[..., None].expand_as(differs)
        return logits, {"routes": is_valid.sum(), "other_routes": (differs & is_valid).sum()}

    def compare_with_sampler(self, batch: Batch, logprobs: Tensor) -> Tallies:
        """Estimate the KL divergence from the sampler, given the targets' log-probabilities [R, L].

        Later updates on the same samples report that of the first, since the weights have moved.
        """
        if "sampled_logprobs" not in batch.answers:
            nothing = logprobs.new_zeros(())
            return {"sampled_tokens": nothing, "mismatch_kl": nothing}
        logprobs = logprobs.detach()
        self.scored.append((batch.keys, logprobs))
        is_scored = batch.targets != IGNORE
        at_first = batch.answers.get("old_logprobs", logprobs)
        divergence = kl_estimate(batch.answers["sampled_logprobs"], at_first)
        return {
            "sampled_tokens": is_scored.sum(),
            "mismatch_kl": divergence.where(is_scored, 0).sum(),
        }

    def metrics(self, prefix: str, tallies: Tallies, count: Tensor) -> dict[str, float]:
        of_ratios = {name for pair in self.ratios.values() for name in pair}
        others = {name: total for name, total in tallies.items() if name not in of_ratios}
        metrics = super().metrics(prefix, others, count)
        for metric, (total, counted) in self.ratios.items():
            if total in tallies and tallies[counted]:
                metrics[metric] = (tallies[total] / tallies[counted]).item()
        return metrics


def kl_estimate(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Return Schulman's k3 for each token that was drawn by the first. It is never negative."""
    log_ratio = other_logprobs - logprobs
    return torch.expm1(log_ratio) - log_ratio


def by_position(values: Tensor, tokens: Tensor | slice, batch: Batch) -> Tensor:
    """Return the values of those tokens of the flattened batch as [R, L], with 0 elsewhere."""
    placed = values.new_zeros(batch.valid.numel())
    placed[tokens] = values
    return placed.view_as(batch.valid)

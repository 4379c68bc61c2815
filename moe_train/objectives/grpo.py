"""Group relative policy optimization, and the losses that have grown from it."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_train.config.objective import ObjectiveConfig
from moe_train.config.schema import Config
from moe_train.objectives.comparing import Anchored, scored_tokens
from moe_train.objectives.logprobs import Logprobs
from moe_train.objectives.objective import Outcome
from moe_train.objectives.on_policy import OnPolicy, by_position, kl_estimate
from moe_train.records import IGNORE, Batch

_BY_SEQUENCE = "grpo", "gspo"  # the losses that average within each sequence first


class GRPO(OnPolicy, Anchored):
    ratios = OnPolicy.ratios | {
        "rl/clipped": ("clipped", "sampled_tokens"),
        "rl/kl": ("kl", "sampled_tokens"),
    }

    @classmethod
    def rewinds_adapters(cls, config: Config, backbone: PreTrainedConfig) -> bool:
        return bool(config.objective.kl) and super().rewinds_adapters(config, backbone)

    @property
    def needs_reference(self) -> bool:
        return bool(self.config.objective.kl)

    def count(self, batch: Batch) -> Tensor:
        settings = self.config.objective
        sequences = batch.answers["sequences"].sum()
        if settings.loss == "dr_grpo":
            return sequences * settings.max_new_tokens
        return sequences if settings.loss in _BY_SEQUENCE else batch.answers["tokens"].sum()

    def loss(self, model: PreTrainedModel, batch: Batch) -> Outcome:
        settings = self.config.objective
        tokens = scored_tokens(batch)
        is_scored = batch.targets != IGNORE
        if settings.kl:
            starting = self.starting_logprobs(model, batch, tokens, settings.temperature)
        logits, of_routes = self.policy_logits(model, batch, tokens)
        policy = Logprobs(logits, batch.targets.flatten()[tokens], settings.temperature)

        # All of these are [R, L], or broadcast to that.
        logprobs = by_position(policy.values, tokens, batch)
        log_ratio = logprobs - batch.answers.get("old_logprobs", logprobs.detach())
        advantages = batch.answers["advantages"][:, None]
        lengths = is_scored.sum(1, keepdim=True).clamp_min(1)
        terms, is_clipped = _surrogate(settings, logprobs, log_ratio, advantages, lengths)
        tallies = {**of_routes, **self.compare_with_sampler(batch, logprobs)}
        tallies["clipped"] = (is_clipped & is_scored).sum()
        if settings.kl:
            # Weighted by the ratio, its gradient is that of the divergence itself.
            kl = kl_estimate(logprobs, by_position(starting, tokens, batch)) * log_ratio.exp()
            terms = terms + settings.kl * kl
            tallies["kl"] = kl.detach().where(is_scored, 0).sum()
        if settings.loss in _BY_SEQUENCE:
            terms = terms / lengths
        return Outcome(policy.attach(terms.where(is_scored, 0).sum()), tallies)


def _surrogate(
    settings: ObjectiveConfig,
    logprobs: Tensor,
    log_ratio: Tensor,
    advantages: Tensor,
    lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and whether its ratio was clipped."""
    if settings.loss == "gspo":
        log_ratio = log_ratio.sum(1, keepdim=True) / lengths
    ratio = log_ratio.exp()
    low, high = settings.ratio_bounds
    clipped = ratio.clamp(low, high)
    if settings.loss == "cispo":
        return -clipped.detach() * advantages * logprobs, ratio > high
    is_clipped = ((ratio < low) & (advantages < 0)) | ((ratio > high) & (advantages > 0))
    return -torch.min(ratio * advantages, clipped * advantages), is_clipped

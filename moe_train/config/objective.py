"""The `objective` section."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from moe_train.config.fields import (
    Count,
    Fraction,
    Free,
    Label,
    NonNegative,
    Positive,
    Section,
    Size,
    Steers,
    Text,
    listed,
)
from moe_train.config.seams import OBJECTIVES, REWARDS, Arguments
from moe_train.errors import first_that_holds

Share = Annotated[float, Field(gt=0, le=1)]

RewardName = Annotated[str, BeforeValidator(REWARDS.check)]

FULL_ATTENTION = ("masked", "denoise")

KEYS_OF_OBJECTIVES = {
    "distill": ("teacher", "divergence", "lm_share", "on_policy"),
    "dpo": ("beta",),
    "grpo": ("reward", "reward_weights", "scale_rewards", "loss", "clip", "clip_high", "kl"),
    "masked": ("mask_rate", "span_mean", "span_lengths", "randomised", "kept"),
    "denoise": ("max_noise", "curriculum_steps", "rounds"),
    "next_occurrence": ("trigger_column", "trigger_value"),
}
KEYS_OF_SAMPLING = ("samples", "max_new_tokens", "updates", "replay")

# The defaults of `clip` and `clip_high`, for the losses whose ratios are of another size.
_CLIPS = {"gspo": (3e-4, 4e-4), "cispo": (0.2, 5.0)}


class ObjectiveConfig(Section):
    name: Annotated[str, BeforeValidator(OBJECTIVES.check)] = "causal"
    """What the model learns: `causal`, `distill`, `dpo`, `grpo`, `masked`, `denoise`, for event \
tables `final_value` and `next_occurrence`, or `package.module:Class`."""
    args: Arguments = Field(default_factory=dict)
    """For your own class: keyword arguments of its constructor."""
    mtp_weight: Steers[Positive] = 0.1
    """With `model.mtp`: the weight of the heads' mean loss, beside the next token's."""
    teacher: Free[Text | None] = None
    """For `distill`: a run, a checkpoint, a transformers folder or a hub id."""
    temperature: Positive = 1.0
    """For `distill` and `grpo`: the temperature of the logits, in the loss and in sampling."""
    divergence: Literal["forward", "reverse"] = "forward"
    """For `distill`: KL(teacher, student), or the reverse, which is the default on-policy."""
    on_policy: bool = False
    """For `distill`: train on the student's own completions of the data's prompts."""
    lm_share: Fraction = 0.0
    """For `distill`: the share of the loss that is the ordinary next-token loss."""
    beta: Positive = 0.1
    """For `dpo`: the factor on the log-ratios. A larger one keeps the model nearer to its \
reference."""
    reward: Steers[Annotated[list[RewardName], BeforeValidator(listed)]] = Field(
        default_factory=list
    )
    """For `grpo`: `exact`, `number`, `json` or `package.module:function`, or a list of them."""
    reward_weights: Steers[Annotated[list[float], BeforeValidator(listed)] | None] = None
    """For `grpo`: each reward's weight in their sum. Default: 1 for each."""
    scale_rewards: Steers[bool] = True
    """For `grpo`: divide each advantage by the standard deviation of its group's rewards."""
    loss: Steers[Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"]] = "dapo"
    """For `grpo`: how the ratios of new to old probabilities are clipped and averaged."""
    clip: Steers[Positive] = 0.2
    """For `grpo`: a ratio is clipped below 1 - `clip`. For `gspo` the default is 3e-4."""
    clip_high: Steers[Positive | None] = None
    """For `grpo`: a ratio is clipped above 1 + `clip_high`, or for `cispo` above `clip_high` \
itself. Default: `clip`; for `gspo` 4e-4, and for `cispo` 5."""
    kl: NonNegative = 0.0
    """For `grpo`: the weight of the KL divergence from the starting model."""
    samples: Size = 8
    """For `grpo` and `on_policy`: completions of each prompt. For `distill` the default is 1."""
    max_new_tokens: Size = 512
    """For `grpo` and `on_policy`: the tokens after which a completion is cut off."""
    updates: Size = 1
    """For `grpo` and `on_policy`: the steps that are taken on each batch of completions."""
    replay: Steers[bool] = True
    """For `grpo` and `on_policy`: routing replay. In training, each token takes the experts that \
it took when it was sampled."""
    mask_rate: Share = 0.15
    """For `masked`: the fraction of a sequence that is masked and scored."""
    span_mean: Annotated[float, Field(ge=1, le=1e6)] = 3.0
    """For `masked`: the mean length of a masked span."""
    span_lengths: Literal["geometric", "poisson"] = "geometric"
    """For `masked`: the distribution of the span lengths."""
    randomised: Fraction = 0.1
    """For `masked`: the fraction of masked positions that show a random value, not the mask."""
    kept: Fraction = 0.1
    """For `masked`: the fraction of masked positions that show their original value."""
    max_noise: Share | None = None
    """For `denoise`: the highest noise level. Default: 1, or for bits 0.5."""
    curriculum_steps: Count = 0
    """For `denoise`: steps over which the highest noise level rises linearly to `max_noise`."""
    rounds: Size = 16
    """For `denoise`: the number of denoising rounds in generation."""
    trigger_column: Text | None = None
    """For `next_occurrence`: a categorical column, among the inputs or the targets."""
    trigger_value: Label | None = None
    """For `next_occurrence`: the value of `trigger_column` that marks an occurrence."""

    @property
    def is_built_in(self) -> bool:
        return self.name in OBJECTIVES.built_in

    @property
    def uses_frozen_model(self) -> bool:
        return self.name in ("distill", "dpo") or (self.name == "grpo" and self.kl > 0)

    @property
    def samples_batches(self) -> bool:
        """Whether the data holds prompts, and the model learns from its own completions."""
        return self.name == "grpo" or (self.name == "distill" and self.on_policy)

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        """The ratios of new to old probabilities that `grpo` does not clip."""
        high = self.clip_high or self.clip
        return (0, high) if self.loss == "cispo" else (1 - self.clip, 1 + high)

    @property
    def model_kind(self) -> str:
        """The objective that the model is built for. A user's own trains a causal one."""
        is_causal = self.name in ("distill", "dpo", "grpo") or not self.is_built_in
        return "causal" if is_causal else self.name

    @property
    def sees_all(self) -> bool:
        """Whether attention is full rather than causal."""
        return self.name in FULL_ATTENTION

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "name" not in self.model_fields_set:
            for name, keys in KEYS_OF_OBJECTIVES.items():
                if given := [key for key in keys if key in self.model_fields_set]:
                    raise ValueError(
                        f"objective.{given[0]} has no effect without objective.name={name}"
                    )
        if self.args and self.is_built_in:
            raise ValueError(f"objective.args has no effect with objective.name={self.name}")
        if (self.name == "distill") != bool(self.teacher):
            raise ValueError("objective.name=distill and objective.teacher each need the other")
        if self.randomised + self.kept > 1:
            raise ValueError("objective.randomised and objective.kept must add up to at most 1")
        if self.name == "next_occurrence" and None in (self.trigger_column, self.trigger_value):
            raise ValueError(
                "objective.name=next_occurrence needs objective.trigger_column and "
                "objective.trigger_value"
            )
        if self.name == "grpo":
            self._settle_grpo()
        elif self.samples_batches:
            self.derive("samples", 1)
            self.derive("divergence", "reverse")
        return self

    def _settle_grpo(self) -> None:
        if self.loss in _CLIPS:
            clip, clip_high = _CLIPS[self.loss]
            if self.loss == "cispo" or not self.is_given("clip"):
                self.derive("clip_high", clip_high)
            self.derive("clip", clip)
        weights = self.reward_weights
        faults = {
            "objective.name=grpo needs objective.reward: exact, number, json or "
            "package.module:function": not self.reward,
            "objective.reward names a reward twice": len(set(self.reward)) < len(self.reward),
            f"objective.reward_weights needs one weight for each of {len(self.reward)} reward(s)": (
                weights is not None and len(weights) != len(self.reward)
            ),
            "objective.samples must be at least 2, since grpo compares a prompt's completions": (
                self.samples < 2
            ),
            "with loss=cispo, objective.clip_high is the largest ratio itself; make it over 1": (
                self.loss == "cispo" and self.ratio_bounds[1] <= 1
            ),
        }
        if fault := first_that_holds(faults):
            raise ValueError(fault)

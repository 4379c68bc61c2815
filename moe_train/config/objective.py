"""The `objective` section."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from moe_train.config.fields import Count, Fraction, Free, Label, Positive, Section, Size, Text
from moe_train.config.seams import OBJECTIVES, Arguments

Share = Annotated[float, Field(gt=0, le=1)]

FULL_ATTENTION = ("masked", "denoise")

KEYS_OF_OBJECTIVES = {
    "distill": ("teacher", "temperature", "lm_share"),
    "dpo": ("beta",),
    "masked": ("mask_rate", "span_mean", "span_lengths", "randomised", "kept"),
    "denoise": ("max_noise", "curriculum_steps", "rounds"),
    "next_occurrence": ("trigger_column", "trigger_value"),
}


class ObjectiveConfig(Section):
    name: Annotated[str, BeforeValidator(OBJECTIVES.check)] = "causal"
    """What the model learns: `causal`, `distill`, `dpo`, `masked`, `denoise`, for event \
tables `final_value` and `next_occurrence`, or `package.module:Class`."""
    args: Arguments = Field(default_factory=dict)
    """For your own class: keyword arguments of its constructor."""
    teacher: Free[Text | None] = None
    """For `distill`: a run, a checkpoint, a transformers folder or a hub id."""
    temperature: Positive = 1.0
    """For `distill`: it divides both models' logits in the KL divergence."""
    lm_share: Fraction = 0.0
    """For `distill`: the share of the loss that is the ordinary next-token loss."""
    beta: Positive = 0.1
    """For `dpo`: it multiplies the log-ratios. A larger one keeps the model nearer its start."""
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
        return self.name in ("distill", "dpo")

    @property
    def model_kind(self) -> str:
        """The objective that the model is built for. A user's own trains a causal one."""
        return self.name if self.is_built_in and not self.uses_frozen_model else "causal"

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
        return self

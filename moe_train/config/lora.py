"""The `train.lora` section."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from moe_train.config.fields import DERIVED, BelowOne, Count, Positive, Section, Size, Text, listed

Targets = Annotated[list[Text], Field(min_length=1), BeforeValidator(listed)]


class LoraOverride(Section):
    targets: Targets
    """Suffixes of the names of adapted weights, such as `down_proj`."""
    rank: Size
    """The rank of their adapters."""
    alpha: Positive
    """The alpha of their adapters."""

    def names(self, weight: str) -> bool:
        """Return whether one of the targets names a weight."""
        path = f".{weight.removesuffix('.weight')}"
        return any(path.endswith(f".{target}") for target in self.targets)


class LoraConfig(Section):
    rank: Count = 0
    """Rank of the LoRA adapters. Above 0, the base model is frozen. 0 is off. Needs the `lora` \
extra."""
    alpha: Positive = DERIVED
    """An adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    targets: Targets | None = None
    """What gets adapters: `all-linear`, components, or suffixes of weight names such as `q_proj`, \
`gate_proj` or `w1`. Default: `all-linear`, which is every linear layer and expert in the blocks."""
    overrides: Annotated[list[LoraOverride], BeforeValidator(listed)] = Field(default_factory=list)
    """A different rank and alpha for some weights, like peft's `rank_pattern` and \
`alpha_pattern`. The first match applies."""
    dropout: BelowOne = 0.0
    """The share of each adapter's input features that a training step drops, on the experts too."""
    train_tokens: bool = True
    """Also train the embedding and output rows of tokens that are new to the model, and of \
special tokens in the data that it never learnt."""

    def rank_and_alpha(self, weight: str) -> tuple[int, float]:
        """Return those of a weight's adapter."""
        settings = next((each for each in self.overrides if each.names(weight)), None) or self
        return settings.rank, settings.alpha

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.derive("alpha", 2.0 * max(1, self.rank))
        for key in ("targets", "overrides", "dropout"):
            if getattr(self, key) and not self.rank:
                raise ValueError(f"train.lora.{key} has no effect without train.lora.rank")
        return self

    @field_serializer("alpha")
    def _only_with_a_rank(self, alpha: float) -> float | None:
        """Or a saved config would impose it on a rank that is added later."""
        return alpha if self.rank else None

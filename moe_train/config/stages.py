"""The `stages` section: what changes from a given step on."""

from pydantic import Field

from moe_train.config.fields import NonNegative, Positive, Section, Size, Text


class StageConfig(Section):
    step: Size
    """The stage's first step. Settings that the stage leaves out keep their earlier values."""
    batch_size: Size | None = None
    """In place of `train.batch_size`."""
    seq_len: Size | None = Field(default=None, ge=2)
    """In place of `data.seq_len`."""
    rope_theta: Positive | None = None
    """In place of `model.rope_theta`, the RoPE base."""
    weights: dict[Text, NonNegative] | None = None
    """A weight for every source in `data.train`, by its name. 0 leaves one out."""

    def __str__(self) -> str:
        changes = self.model_dump(exclude={"step", "weights"}, exclude_none=True)
        mix = " : ".join(f"{name} {weight:g}" for name, weight in (self.weights or {}).items())
        described = [f"{key} {value:,.10g}" for key, value in changes.items()]
        return ", ".join([*described, mix] if mix else described)

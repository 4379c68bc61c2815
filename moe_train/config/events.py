"""The `data.events` section."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from moe_train.config.fields import Count, Fixed, Label, NonNegative, Section, Size, Text, listed

BUILTIN_EVENTS = "builtin:statements"


def _known_format(text: str) -> str:
    try:
        datetime.strptime(datetime(2001, 2, 3, tzinfo=UTC).strftime(text), text)
    except (ValueError, re.error) as error:
        raise ValueError(f"{text!r} is no format for strptime; try %d/%m/%Y %H:%M") from error
    return text


Names = Annotated[list[Label], BeforeValidator(listed)]
Kind = Literal["category", "real"]


class EventsConfig(Section):
    sequence: Label | None = None
    """The column that groups rows into sequences, such as a user id. Default: one sequence."""
    order: Names = Field(default_factory=list)
    """Columns of numbers or dates to sort a sequence by. Default: the order of the rows."""
    inputs: Names = Field(default_factory=list)
    """Columns that the model reads. Default: the targets."""
    targets: Fixed[Names] = Field(default_factory=list)
    """Columns that the model predicts. Default: the inputs."""
    types: dict[Label, Kind] = Field(default_factory=dict)
    """`category` or `real`, by column. Default: `real` for those with decimals."""
    weights: dict[Label, NonNegative] = Field(default_factory=dict)
    """The weight of each target's loss, by column. Default: 1."""
    class_weights: dict[Label, Literal["balanced"] | dict[Label, NonNegative]] = Field(
        default_factory=dict
    )
    """For each target: a loss weight for each value, or `balanced` for inverse frequencies."""
    max_categories: Annotated[Size, Field(le=1_000_000)] = 1000
    """How many of its most frequent values a column keeps. The rest count as `(other)`."""
    split: Literal["time", "sequence"] = "time"
    """Hold out the end of each sequence, or whole sequences. For `final_value` and \
`next_occurrence` the default is `sequence`."""
    context: Count | None = None
    """How many events at the start of a validation window are context, and not scored. Default: \
half the window, or 0 for `final_value` and `next_occurrence`."""
    stride: Fixed[Size | None] = None
    """Events between the starts of training windows. Default: `data.seq_len` - 1."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: detected from each file's numbers."""
    date_format: Annotated[Text, AfterValidator(_known_format)] | None = None
    """A `strptime` format, such as `%d/%m/%Y`. Default: detected from each file's dates."""

    @property
    def columns(self) -> list[str]:
        """That the model has a place for: the inputs first."""
        return list(dict.fromkeys([*self.inputs, *self.targets]))

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.derive("inputs", self.targets)
        self.derive("targets", self.inputs)
        for key in ("order", "inputs", "targets"):
            if len({*getattr(self, key)}) < len(getattr(self, key)):
                raise ValueError(f"data.events.{key} names a column twice")
        _check_among("types", self.types, self.columns, "inputs or targets")
        _check_among("weights", self.weights, self.targets, "targets")
        _check_among("class_weights", self.class_weights, self.targets, "targets")
        return self


def _check_among(key: str, names: Iterable[str], allowed: list[str], what: str) -> None:
    if strays := [name for name in names if name not in allowed]:
        raise ValueError(f"data.events.{key} has {strays[0]}, which is not among the {what}")

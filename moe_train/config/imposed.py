"""The settings that come from a launcher, a DeepSpeed file or a model, and not from the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# By dotted key: the value, and what has fixed it, for a message.
FixedSettings = Mapping[str, tuple[Any, str]]


@dataclass(frozen=True)
class Imposed:
    """Values by dotted key, each of which replaces the schema's default or a preset's value."""

    fixed: FixedSettings = field(default_factory=dict)  # a value that the user gives must agree
    defaults: Mapping[str, Any] = field(default_factory=dict)  # a value that the user gives wins

    def values(self) -> dict[str, Any]:
        return {**self.defaults, **{key: value for key, (value, _) in self.fixed.items()}}


NOTHING_IMPOSED = Imposed()


def fixed_by(origin: str, values: Mapping[str, Any]) -> FixedSettings:
    return {key: (value, origin) for key, value in values.items()}

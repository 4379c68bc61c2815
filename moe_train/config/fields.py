"""The base class and value types of the schema."""

import os
from enum import Enum
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

# A size that defaults to a function of the others: None until the section is validated.
DERIVED: Any = None

T = TypeVar("T")


class OnResume(Enum):
    """Whether a resumed run may change a key. A section's rule holds for keys that have none."""

    FREE = "free"
    STEERS = "steers"  # it may, but steps that are repeated then come out differently
    FIXED = "fixed"  # it gives the saved tensors, or the position in the data, their meaning


Free = Annotated[T, OnResume.FREE]
Steers = Annotated[T, OnResume.STEERS]
Fixed = Annotated[T, OnResume.FIXED]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def derive(self, key: str, value: Any) -> None:
        """Give a key that was left out a value that follows from others. It stays left out."""
        if key not in self.model_fields_set:
            vars(self)[key] = value

    def is_given(self, key: str) -> bool:
        return key in self.model_fields_set

    def given(self) -> dict[str, Any]:
        """Return the section as JSON, without the keys that have a default or derived value."""
        values = self.model_dump(mode="json")
        tree = {}
        for key, field in type(self).model_fields.items():
            value = getattr(self, key)
            if isinstance(value, Section):
                tree[key] = value.given()
            elif key in self.model_fields_set or (
                isinstance(value, dict | list)  # which can change without being set
                and value != field.get_default(call_default_factory=True)
            ):
                tree[key] = values[key]
        return tree


def _whole_number(value: Any) -> Any:
    """Let `2e9` through as a count."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value  # the integer check names it
    return value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_label(value: Any) -> Any:
    """YAML reads `3` and `true` as other things than text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int) else value


def listed(value: Any) -> Any:
    """Let one item stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole_number)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole_number)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text)]
Label = Annotated[str, BeforeValidator(_as_label)]

Component = Literal["embedding", "attention", "router", "experts", "mlp", "norm", "output", "other"]
Precision = Literal["fp32", "bf16", "fp16"]
Offload = Literal["none", "cpu", "disk"]  # the fastest first
OffloadChoice = Literal["auto", Offload]

"""The base class and value types of the schema."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

# A size that defaults to a function of the others: None until the section is validated.
DERIVED: Any = None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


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


Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole_number)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole_number)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_path_as_text)]

Component = Literal["embedding", "attention", "router", "experts", "mlp", "norm", "output", "other"]
Precision = Literal["fp32", "bf16", "fp16"]

"""What `generate` and `chat` are asked for, checked without torch."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from moe_train.config.data import DataConfig
from moe_train.config.tree import Tree, merge, parse_override
from moe_train.config.validation import validate
from moe_train.errors import UserError, first_that_holds

ENCODING_KEYS = ("chat_template", "chat_template_kwargs", "keep_special_tokens")
FILE_KEYS = (*ENCODING_KEYS, "format", "encoding", "quotes", "text_field", "rename")


class Drawing(NamedTuple):
    """How tokens are drawn."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    def checked(self) -> "Drawing":
        """Return it with plain Python numbers, or refuse an impossible value."""
        faults = {
            "max_new_tokens must be at least 1": self.max_new_tokens < 1,
            f"min_new_tokens must be from 0 to max_new_tokens, {self.max_new_tokens}": (
                not 0 <= self.min_new_tokens <= self.max_new_tokens
            ),
            "temperature must be 0, or at least 0.0001": (
                self.temperature != 0 and not 1e-4 <= self.temperature < math.inf
            ),
            "top_p must be above 0 and at most 1": not 0 < self.top_p <= 1,
            "seed must be from 0 to 2**63": not 0 <= self.seed <= 2**63,
        }
        if fault := first_that_holds(faults):
            raise UserError(fault)
        most, fewest, temperature, top_p, seed = self
        return Drawing(int(most), int(fewest), float(temperature), float(top_p), int(seed))


def check_samples(
    samples: int, temperature: float, reward: object, best: object, min_reward: float | None
) -> None:
    faults = {
        "samples must be at least 1": samples < 1,
        "at temperature 0 all samples are the same; raise it, or take one sample": (
            samples > 1 and temperature == 0
        ),
        "--best needs a --reward to choose by": best is not None and reward is None,
        "--min-reward goes with --best": min_reward is not None and best is None,
        "min_reward must be a number": min_reward is not None and math.isnan(min_reward),
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)


def check_unicode(text: str, name: str) -> None:
    if text.encode(errors="ignore").decode() != text:
        raise UserError(f"{name} must be valid Unicode")


def data_overrides(overrides: Sequence[str], keys: Sequence[str]) -> Tree:
    """Return the `data` section that the overrides set. They may set only those keys of it."""
    trees = [parse_override(override) for override in overrides]
    for override, tree in zip(overrides, trees, strict=True):
        section = tree.get("data")
        if not isinstance(section, dict) or section.keys() - keys:
            raise UserError(
                f"{override.partition('=')[0]} has no effect here; the settings that do are "
                f"{', '.join(f'data.{key}' for key in keys)}"
            )
    given: Tree = reduce(merge, (tree["data"] for tree in trees), {})
    _validated(given)
    return given


def reading_settings(trained_on: DataConfig, given: Tree) -> DataConfig:
    """Return how to read prompts: as the model's own data was read, unless told otherwise."""
    inherited = {"encoding", "quotes", "text_field", "rename", "keep_special_tokens"}
    return _validated(merge(trained_on.model_dump(mode="json", include=inherited), given))


def _validated(data: Tree) -> DataConfig:
    if data.get("format") in ("tokens", "events"):
        raise UserError(f"data.format={data['format']} holds no prompts; give a file of rows")
    return validate({"data": data}).data

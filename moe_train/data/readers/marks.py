"""The marks with which a turn or a row says whether it is to be learnt."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

# Each spelling, and the truth value with which it says "learn this".
MARKS = {
    **dict.fromkeys(("train", "training", "trainable", "do_train", "learn"), True),
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "label", "kto_tag", "chosen"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_WORDS = {
    **dict.fromkeys(("true", "yes", "chosen", "accepted", "desirable", "good"), True),
    **dict.fromkeys(("false", "no", "rejected", "undesirable", "bad"), False),
}


def number_in(value: Any) -> float | None:
    """Also as a table spells it. A boolean is none."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value.replace(",", "."))
    return value if type(value) in (int, float) else None


def truth(value: Any) -> bool | None:
    """Of a boolean, a verdict such as "rejected", 1, or a number up to 0. Otherwise None."""
    if (number := number_in(value)) is not None:
        return number == 1 if number == 1 or number <= 0 else None
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def forbidding(fields: Mapping[str, Any]) -> list[str]:
    """The marks among the fields that say "do not learn this"."""
    return sorted(key for key in fields.keys() & MARKS if truth(fields[key]) == (not MARKS[key]))


def is_learnt(fields: Mapping[str, Any]) -> bool:
    return not forbidding(fields)

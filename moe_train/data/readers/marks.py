"""The marks with which a turn or a row says whether it is to be learnt."""

from collections.abc import Mapping
from typing import Any

# Each spelling, and the truth value with which it says "learn this".
MARKS = {
    **dict.fromkeys(("train", "training", "trainable", "do_train", "learn"), True),
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "label", "kto_tag"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_WORDS = {"true": True, "yes": True, "false": False, "no": False}


def truth(value: Any) -> bool | None:
    """Of a boolean, or 0 or 1, also as a table spells them. None for any other value."""
    if isinstance(value, str):
        word = value.strip().lower()
        return _WORDS.get(word, {"0": False, "0.0": False, "1": True, "1.0": True}.get(word))
    return bool(value) if value in (0, 1) else None


def is_learnt(fields: Mapping[str, Any]) -> bool:
    return not any(truth(fields[key]) == (not MARKS[key]) for key in fields.keys() & MARKS)

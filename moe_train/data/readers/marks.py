"""The marks with which a turn or a row says whether it is to be learnt."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moe_train.data.readers.json_values import is_filled
from moe_train.errors import UserError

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
_PLACEHOLDERS = {
    *("nan", "<na>", "n/a", "#n/a", "na", "none", "null", "nil", "unknown", "tbd", "?", "-", "--")
}


class MarkCheck:
    """Refuses the marks of one source's rows, or of its turns, that say neither yes nor no."""

    def __init__(self, may_be_empty: bool) -> None:
        """Unless `may_be_empty`, an empty mark is refused where others say "learn this"."""
        self._may_be_empty = may_be_empty
        self._has_verdicts = False
        self._affirmed: set[str] = set()
        self._first_class: tuple[Any, str] | None = None
        self._first_gaps: dict[str, str] = {}

    def check(self, name: str, value: Any, place: str, spelling: str) -> None:
        """Refuse an unreadable mark, which the file calls `spelling`.

        A `label` may be a class instead.
        """
        mark = truth(value)
        if not is_filled(value.strip() if isinstance(value, str) else value):
            self._first_gaps.setdefault(name, place)
        elif mark is None and (name != "label" or is_placeholder(value)):
            raise _unreadable(spelling, repr(value), place)
        elif mark is None:
            self._first_class = self._first_class or (value, place)
        elif name != "label" or number_in(value) is None:
            self._has_verdicts |= name == "label"
            self._affirmed |= {name} if mark == MARKS[name] else set()

        if name == "label" and self._has_verdicts and self._first_class:
            raise _unreadable(spelling, repr(self._first_class[0]), self._first_class[1])
        # pandas saves a NaN as an empty cell, or as null.
        if not self._may_be_empty and name in self._affirmed and name in self._first_gaps:
            raise _unreadable(spelling, "empty", self._first_gaps[name])


def _unreadable(spelling: str, value: str, place: str) -> UserError:
    spelling = spelling.strip()
    return UserError(
        f"{place}: {spelling} is {value:.40}, but as a mark it must say whether to learn or not, "
        f"with 1 or 0, or true or false; mend it, or set data.rename.{spelling}=null to ignore it"
    )


def is_placeholder(value: Any) -> bool:
    """Return whether it stands for a value that is missing, as NaN does."""
    return isinstance(value, str | float) and str(value).strip().lower() in _PLACEHOLDERS


def number_in(value: Any) -> float | None:
    """Return the cell's number, also as a table spells it. A boolean is none."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value.replace(",", "."))
    return value if type(value) in (int, float) else None


def truth(value: Any) -> bool | None:
    """Return the truth of a boolean, a verdict such as "rejected", 1, or a number up to 0."""
    if (number := number_in(value)) is not None:
        return number == 1 if number == 1 or number <= 0 else None
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def forbidding(fields: Mapping[str, Any]) -> list[str]:
    """Return the marks among the fields that say "do not learn this"."""
    return sorted(key for key in fields.keys() & MARKS if truth(fields[key]) == (not MARKS[key]))


def is_learnt(fields: Mapping[str, Any]) -> bool:
    return not forbidding(fields)

"""The built-in rewards. Each gives 1 to a completion that matches its row's `answer`, or else 0."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from moe_train.errors import UserError

_END_OF_REASONING = "</think>"

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![.\w])\.\d+"
_NUMBER = re.compile(
    rf"""
    (?P<sign>(?<![A-Za-z0-9)%-])-[$€£¥]?)?  # after a word or a number, it is a hyphen
    (?<![A-Za-z0-9])                        # the 2 of CO2 is no number
    (?P<numerator>(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?)
    (?:/(?P<denominator>{_DIGITS}))?
    """,
    re.VERBOSE,
)
# Other spellings, each with the plain one that `_NUMBER` reads.
_SPELLINGS = {
    "\N{MINUS SIGN}|\N{EN DASH}": "-",
    r"\\(?=\$)": "",
    "(?<=\\d)(?:\\{,\\}|\\\\,|[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}\N{NO-BREAK SPACE}])": ",",
    r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}": r"\1/\2",
    r"(?<=[A-Za-z}])\^(?:\d+|\{-?\d+\})": "",  # the power of a unit, as in m^2
}
# Whole answers, as spreadsheets write them, whose last number is not their value.
_UNCLEAR_NUMBER = re.compile(
    r"""
    (?!-?\d{1,3}(?:,\d{3})+$) -?\d[\d. ]*,\d+  # 0,5 and 1.234,5, but not 1,234
    | -?\d{1,3}(?:\ \d{3})+(?:\.\d+)?          # 1 200
    | -?\d{1,3}(?:\.\d{3}){2,}                 # 1.200.000
    | \(\d[\d.]*(?:,\d{3}[\d.]*)*\)            # (6), for -6
    | \d[\d.,]*-                               # 6-
    | \#DIV/0!
    """,
    re.VERBOSE,
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_CODE_FENCE = re.compile(r"```(?:json[c5]?|[A-Za-z]+(?=[ \t]*\n))?(.*?)```", re.DOTALL | re.I)
_NOT_JSON = object()


def exact(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float]:
    """Compare the whole text, but for the white space around it."""
    pairs = zip(completions, answer, strict=True)
    return [float(_reply(completion) == _expected(right)) for completion, right in pairs]


def final_number(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float]:
    """Compare the value of the last number, or of the one in the last `\\boxed{}`."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        text = _expected(right)
        if _UNCLEAR_NUMBER.fullmatch(text.replace("\N{MINUS SIGN}", "-")):
            raise UserError(f"the answer {right!r:.60} is no plain number; write it as in -1234.5")
        expected = _last_number(text)
        if expected is None:
            raise UserError(f"the answer {right!r:.60} holds no number")
        rewards.append(float(_last_number(_reply(completion)) == expected))
    return rewards


def equal_json(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float]:
    """Compare JSON values: the whole text's, or else that of its last code fence."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        expected = _json_in(_expected(right))
        if expected is _NOT_JSON:
            raise UserError(f"the answer {right!r:.60} is not JSON")
        rewards.append(float(_json_in(_reply(completion)) == expected))
    return rewards


def _reply(completion: Any) -> str:
    """Return what a string or a list of turns says after any reasoning."""
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return str(text).rpartition(_END_OF_REASONING)[2].strip()


def _expected(answer: Any) -> str:
    """Return an answer as text. One that is a number, a list or an object is spelt as JSON."""
    is_nan = isinstance(answer, float) and math.isnan(answer)  # which pandas writes for no value
    if answer is None or is_nan or not str(answer).strip():
        raise UserError("the row has no answer")
    if isinstance(answer, str):
        return _reply(answer)
    return str(answer) if isinstance(answer, Decimal) else json.dumps(answer, ensure_ascii=False)


def _last_number(text: str) -> Fraction | None:
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    boxes = _BOXED.findall(text)
    numbers = list(_NUMBER.finditer(boxes[-1] if boxes else text))
    if not numbers:
        return None
    last = numbers[-1]
    numerator = _value_of(last["numerator"])
    denominator = _value_of(last["denominator"] or "1")
    if not denominator:
        return None
    return (-numerator if last["sign"] else numerator) / denominator


def _value_of(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))


def _json_in(text: str) -> Any:
    for candidate in (text, *_CODE_FENCE.findall(text)[-1:]):
        try:
            return json.loads(
                candidate, parse_int=_json_number, parse_float=_json_number, parse_constant=_refuse
            )
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return _NOT_JSON


def _json_number(digits: str) -> tuple[Decimal]:
    """Return a number's exact value, wrapped so that 1 equals 1.0 but not true."""
    return (Decimal(digits),)


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")

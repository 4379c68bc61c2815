"""Numbers as spreadsheets write them, with either decimal mark."""

import re
import unicodedata
from decimal import Decimal

MARKS = (".", ",")

_GAPS = {"na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_CURRENCY = "[$\u20ac\u00a3\u00a5]"
_DRESSED = re.compile(
    rf"(\()?([-+]?){_CURRENCY}? ?([-+]?[\d.,][\d.,' eE+-]*?) ?(?:{_CURRENCY}|(%))?(?(1)\))",
    re.ASCII,
)
_PLAIN = str.maketrans({"\u2212": "-", "\u2019": "'"})
_BODIES = {
    mark: re.compile(
        rf"([-+]?(?:\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d\d\d)+"
        rf"|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d\d\d))"
        rf"(?:[{mark}](\d*))?([eE][-+]?\d{{1,3}})?"
    )
    for mark, other in (MARKS, MARKS[::-1])
}
_BARE = {mark: re.compile(rf"-?\d{{1,19}}(?:[{mark}]\d{{1,9}})?", re.ASCII) for mark in MARKS}


def is_gap(cell: str) -> bool:
    """Return whether a cell stands for an empty one, in a column of reals."""
    return not cell or cell.casefold() in _GAPS


def read_number(cell: str, mark: str) -> Decimal | None:
    if _BARE[mark].fullmatch(cell):  # nearly all are, and this is much faster
        return Decimal(cell.replace(",", "."))
    plain = unicodedata.normalize("NFKC", cell).translate(_PLAIN)
    dressed = _DRESSED.fullmatch(f"-{plain[:-1]}" if plain.endswith("-") else plain)
    body = dressed and _BODIES[mark].fullmatch(dressed[2] + dressed[3])
    if not (dressed and body and re.search(r"\d", body[1] + (body[2] or ""))):
        return None
    number = Decimal(f"{re.sub(r'[^-0-9]', '', body[1])}.{body[2] or 0}{body[3] or ''}")
    return number.scaleb(-2 * bool(dressed[4])) * (-1 if dressed[1] else 1)


def is_whole(cell: str, mark: str) -> bool:
    """Return whether a cell that is a number is written as an integer."""
    return not re.search(rf"[{mark}eE%]", unicodedata.normalize("NFKC", cell))

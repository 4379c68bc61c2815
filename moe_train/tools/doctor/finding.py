"""One line of the doctor's report."""

from typing import NamedTuple


class Finding(NamedTuple):
    topic: str
    subject: str
    detail: str
    fix: str | None = None  # if it is a problem

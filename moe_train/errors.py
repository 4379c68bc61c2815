"""The errors that the command line prints without a traceback."""

import re
from collections.abc import Mapping

_TORCHS_WORDS = r"can't allocate memory|out of memory|bad_alloc"


class UserError(ValueError):
    """A mistake in a config, a file or an argument. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that cannot go on, through no mistake in its input."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(re.search(_TORCHS_WORDS, str(error)))


def first_line(error: Exception) -> str:
    """Of another library's message, to quote in ours. With the next, if it leads on to it."""
    first, *rest = (line.strip() for line in str(error).strip().splitlines() or [""])
    return " ".join([first, *rest[:1]]) if first.endswith(":") else first


def first_that_holds(conditions: Mapping[str, object]) -> str | None:
    """From a table of messages, each with whether it applies."""
    return next((message for message, holds in conditions.items() if holds), None)

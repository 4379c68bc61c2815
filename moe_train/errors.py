"""The errors that the command line prints without a traceback."""

from collections.abc import Mapping


class UserError(ValueError):
    """A mistake in a config, a file or an argument. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that cannot go on, through no mistake in its input."""


def first_line(error: Exception) -> str:
    """Of another library's message, to quote in ours. With the next, if it leads on to it."""
    first, *rest = (line.strip() for line in str(error).strip().splitlines() or [""])
    return " ".join([first, *rest[:1]]) if first.endswith(":") else first


def first_that_holds(conditions: Mapping[str, object]) -> str | None:
    """From a table of messages, each with whether it applies."""
    return next((message for message, holds in conditions.items() if holds), None)

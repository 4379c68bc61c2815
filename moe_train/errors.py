"""The errors that the command line prints without a traceback."""


class UserError(ValueError):
    """A mistake in a config, a file or an argument. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A run that cannot go on, through no mistake in its input."""


def first_line(error: Exception) -> str:
    """Of another library's message, to quote in ours."""
    return str(error).strip().partition("\n")[0]

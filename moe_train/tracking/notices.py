"""Messages for the user: the package's log records, and text made safe to print."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """Spell out control characters, so that text from data cannot drive the terminal."""
    text = without_controls(text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tag = "warning" if record.levelno >= logging.WARNING else "info"
        # Looked up each time, since a progress bar swaps it to print above itself.
        print(f"[{tag}] {printable(record.getMessage())}", file=sys.stderr, flush=True)


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print our packages' log records on standard error, unless logging is set up."""
    loggers = [logging.getLogger(name) for name in ("moe_train", "moe_train_kernels")]
    levels = {logger: logger.level for logger in loggers if not logger.hasHandlers()}
    handler = _Notices() if os.environ.get("RANK", "0") == "0" else logging.NullHandler()
    for logger, level in levels.items():
        logger.addHandler(handler)
        logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)

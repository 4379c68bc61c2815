"""Messages for the user: the package's log records, and text made safe to print."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from data cannot drive the terminal."""
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tag = "warning" if record.levelno >= logging.WARNING else "info"
        # Looked up each time, since a progress bar swaps it to print above itself.
        print(f"[{tag}] {printable(record.getMessage())}", file=sys.stderr, flush=True)


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print the package's log records on standard error, unless logging is set up."""
    logger = logging.getLogger("moe_train")
    if logger.hasHandlers():
        yield
        return
    first_rank = os.environ.get("RANK", "0") == "0"
    handler, level = _Notices() if first_rank else logging.NullHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

"""Shows how far the preparation of a corpus has come."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import filesize, progress
from rich.console import Console

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def byte_progress(activity: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each count of bytes done: a bar on a terminal, else lines."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_interactive
    )
    task = bar.add_task(activity, total=total)
    of_total = "" if total is None else f" of {filesize.decimal(total)}"
    last_line = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            done = filesize.decimal(int(bar.tasks[0].completed))
            logger.info("%s: %s%s", activity, done, of_total)

    if bar.disable:
        logger.info("%s%s", activity, "" if total is None else f": {filesize.decimal(total)}")
        yield advance
    else:
        with bar:
            yield advance

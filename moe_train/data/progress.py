"""Shows how far the preparation of a corpus, or a job over its rows, has come."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich import filesize, progress
from rich.console import Console

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


Advance = Callable[[int], None]


def byte_progress(activity: str, total: int | None) -> AbstractContextManager[Advance]:
    """Give a function to call with each count of bytes done."""
    return _progress(activity, total, 0, progress.DownloadColumn(), filesize.decimal)


def row_progress(
    activity: str, total: int | None, done: int = 0
) -> AbstractContextManager[Advance]:
    """Give a function to call with each count of rows done, beyond those that are already."""
    return _progress(activity, total, done, progress.MofNCompleteColumn(), "{:,} row(s)".format)


@contextmanager
def _progress(
    activity: str,
    total: int | None,
    done: int,
    amount: progress.ProgressColumn,
    in_words: Callable[[int], str],
) -> Iterator[Advance]:
    """Show a bar on a terminal, and elsewhere a line now and then."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        amount,
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_interactive
    )
    task = bar.add_task(activity, total=total, completed=done)
    of_total = "" if total is None else f" of {in_words(total)}"
    last_line = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info("%s: %s%s", activity, in_words(int(bar.tasks[0].completed)), of_total)

    if bar.disable:
        logger.info("%s%s", activity, "" if total is None else f": {in_words(total)}")
        yield advance
    else:
        with bar:
            yield advance

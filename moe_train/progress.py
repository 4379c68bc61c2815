"""Shows work that takes long: a bar or a spinner on a terminal, and elsewhere a line at times.

Nothing shows in the first two seconds, so any work that may be slow can be put under `progress`.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from operator import length_hint
from typing import TypeVar

from rich import filesize
from rich.console import Console, RenderableType
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

logger = logging.getLogger(__name__)

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_LINES = 30.0

T = TypeVar("T")
Advance = Callable[[int], None]
InWords = Callable[[int], str]

_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def progress(
    activity: str,
    total: int | None = None,
    in_words: InWords | None = None,
    done: int = 0,
    takes_streams: bool = True,
) -> Iterator[Advance]:
    """Show an activity while it lasts, and give a function to call with each amount done.

    Args:
        in_words: spells an amount. Without it, only the share of the total shows.
        done: the amount that is done already.
        takes_streams: stand in for `sys.stdout` and `sys.stderr`, to print above the bar.
    """
    console = _console.get() or Console(stderr=True)
    display = _Display(console, activity, total, in_words, done, takes_streams)
    is_drawn = console.is_interactive and os.environ.get("RANK", "0") == "0"
    with drawing_on(console), display if is_drawn else _logging(display):
        yield lambda amount: display.advance(display.task.id, amount)


def byte_progress(activity: str, total: int | None) -> AbstractContextManager[Advance]:
    return progress(activity, total, filesize.decimal)


def row_progress(
    activity: str, total: int | None, done: int = 0
) -> AbstractContextManager[Advance]:
    return progress(activity, total, "{:,} row(s)".format, done)


def tracked(activity: str, items: Iterable[T], count: int | None = None) -> Iterator[T]:
    """Yield the items, and show what share of them is done. Give the `count` of an iterator's."""
    with progress(activity, count or length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def drawing_on(console: Console) -> Iterator[None]:
    """Have activities draw on that console, below whatever it is showing."""
    outer = _console.get()
    _console.set(console)
    try:
        yield
    finally:
        _console.set(outer)


class _Display(Progress):
    """One activity's line."""

    def __init__(
        self,
        console: Console,
        activity: str,
        total: int | None,
        in_words: InWords | None,
        done: int,
        takes_streams: bool,
    ) -> None:
        self._amount = _Amount(in_words)
        bar = (BarColumn(), self._amount, TimeRemainingColumn())
        super().__init__(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            *(bar if total else (self._amount, TimeElapsedColumn())),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=takes_streams and sys.stdout.isatty(),  # a pipe keeps its output
            redirect_stderr=takes_streams,
        )
        self.add_task(activity, total=total, completed=done)
        [self.task] = self.tasks

    def get_renderables(self) -> Iterable[RenderableType]:
        if any((task.elapsed or 0) >= QUIET_SECONDS for task in self.tasks):
            yield from super().get_renderables()

    def as_text(self) -> str:
        amount = self._amount.render(self.task).plain
        return f"{self.task.description}: {amount}" if amount else self.task.description


class _Amount(ProgressColumn):
    def __init__(self, in_words: InWords | None) -> None:
        super().__init__()
        self._in_words = in_words

    def render(self, task: Task) -> Text:
        if self._in_words is None:
            return Text(f"{task.percentage:.0f}%" if task.total else "")
        of_total = "" if task.total is None else f" of {self._in_words(int(task.total))}"
        return Text(self._in_words(int(task.completed)) + of_total)


@contextmanager
def _logging(display: _Display) -> Iterator[None]:
    """Log the line from a thread, since the work may be one long call."""
    has_ended = threading.Event()

    def log() -> None:
        seconds = QUIET_SECONDS
        while not has_ended.wait(seconds):
            logger.info("%s", display.as_text())
            seconds = SECONDS_BETWEEN_LINES

    thread = threading.Thread(target=log, name="moe-train-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()

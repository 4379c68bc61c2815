"""Turns a request to stop into a flag, which the loop reads between steps.

A request is a signal, the end of the launcher, or the end of whatever reads the output.
"""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import FrameType
from typing import Any, TextIO, cast

import psutil

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
# A launcher passes Ctrl-C on, so one keypress can arrive twice.
_SECONDS_TO_INSIST = 2
_LAUNCHERS = {
    *("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
}
# Like signals, these belong to the whole process.
_signalled = threading.Event()
_pipe_closed = threading.Event()


class StopRequest:
    """Remembers the first signal. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self._signal = 0
        self._received_at = 0.0

    @property
    def signal(self) -> int:
        """The number of the signal, or 0 if there has been none yet."""
        return self._signal or (signal.SIGPIPE if _pipe_closed.is_set() else 0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals meanwhile, if this is the main thread. No other may."""
        numbers = set(STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ())
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
            numbers.discard(signal.SIGHUP)
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if not self._signal:
            self._signal = number
            self._received_at = time.monotonic()
            _signalled.set()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _SECONDS_TO_INSIST:
            raise KeyboardInterrupt


def exception_for(number: int) -> BaseException:
    """Return what ends the program as the signal would have, now that the run is saved."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def following_launcher() -> Iterator[None]:
    """Send this process SIGTERM if its launcher ends. `deepspeed` passes no signal on."""
    launchers = list(filter(_is_launcher, psutil.Process().parents()))
    done = threading.Event()

    def follow() -> None:
        while not (done.wait(0.5) or _signalled.is_set()):  # a second signal could cut a save short
            if any(map(_has_ended, launchers)):
                os.kill(os.getpid(), signal.SIGTERM)
                return

    _signalled.clear()
    if launchers:
        threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _is_launcher(process: psutil.Process) -> bool:
    try:
        words = process.cmdline()
    except psutil.Error:  # it is another user's, or has ended
        return False
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return Path(program).name in _LAUNCHERS and Path(words[0]).name.lower().startswith("python")


def _has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    return True


@contextmanager
def outliving_output() -> Iterator[None]:
    """Discard what is printed to a closed pipe or terminal, so that the run gets to save."""
    out = cast(TextIO, sys.stdout and _Output(sys.stdout))
    err = cast(TextIO, sys.stderr and _Output(sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        _pipe_closed.clear()


class _Output:
    """A stream that turns to the null device once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *text: str) -> None:
        try:
            action(*text)
        except OSError as error:
            if error.errno == errno.EPIPE:
                _pipe_closed.set()
            elif error.errno != errno.EIO:  # a terminal's, which sends SIGHUP if it wants a stop
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

"""Turns a request to stop into a flag, which the loop reads between steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# A launcher passes Ctrl-C on, so one keypress can arrive twice.
_SECONDS_TO_INSIST = 2


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0  # none yet
        self._since = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Python lets only the main thread listen."""
        on_main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, self._receive) for n in STOP_SIGNALS if on_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _SECONDS_TO_INSIST:
            raise KeyboardInterrupt


def exception_for(number: int) -> BaseException:
    """What ends the program as the signal would have, now that the run is saved."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

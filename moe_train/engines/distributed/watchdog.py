"""Ends a run whose ranks have stopped making progress, or have lost each other."""

import faulthandler
import os
import re
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from torch.distributed import DistError

from moe_train.errors import TrainingError

_STANDARD_ERROR = 2
# The first rank to exit gets the others killed, and they should have time to show their stacks.
_GRACE_SECONDS = 3


class Watchdog:
    """A thread that exits the process, since the main one may be stuck where no signal reaches."""

    def __init__(self, rank: int, ranks: int, timeout: float) -> None:
        self._rank = rank
        self._ranks = ranks
        self._timeout = timeout
        self._done = threading.Event()
        self.beat()

    def __enter__(self) -> Self:
        if self._ranks > 1:  # one process waits for nobody, and may be paused in a debugger
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def _watch(self) -> None:
        while not self._done.wait(min(1, self._timeout / 10)):
            if time.monotonic() - self._last_beat > self._timeout:
                _report(
                    f"moe-train: error: rank {self._rank} has made no progress for "
                    f"{self._timeout:g} s (run.timeout). A rank that is not waiting in a "
                    "collective, or that shows no stack, is the one that stalled. If all are "
                    "waiting, check the network. The same command resumes. Its stack:"
                )
                faulthandler.dump_traceback(_STANDARD_ERROR)
                time.sleep(_GRACE_SECONDS)
                os._exit(1)


@contextmanager
def naming_lost_ranks(rank: int) -> Iterator[None]:
    """Turn the backend's error about a peer into ours, after showing where this rank was."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, which carry the name of its source file.
        if not (isinstance(error, DistError) or "gloo/transport" in str(error)):
            raise
        frames = "".join(traceback.format_tb(error.__traceback__))
        _report(f"rank {rank} was here when it lost the others:\n{frames}")
        reason = re.sub(r"^\[.*?\] ", "", str(error).strip().partition("\n")[0])
        raise TrainingError(
            f"rank {rank} cannot reach another rank, which has died, never started or been cut "
            f"off ({reason}). Run the same command again to resume"
        ) from error


def _report(text: str) -> None:
    os.write(_STANDARD_ERROR, f"{text}\n".encode(errors="backslashreplace"))

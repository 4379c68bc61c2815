"""The process that copies a run's folder to a tracker: `python -m ...feeder TRACKER DESCRIPTOR`.

It imports the tracker, and then reads an `Order` from that descriptor. It follows the folder until
its standard input has the run's ending, or closes, in which case the order's ending counts. The
ending `sweep` only ends the MLflow run of the sweep that the run is a trial of.

Its standard output has a line `link ...` for each way to the run's page that it learns of. On any
error it adds the reason, in one line, and exits with 1.
"""

import gc
import json
import os
import pkgutil
import select
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from filelock import FileLock

from moe_train.config.run_folder import RunFolder
from moe_train.errors import first_line
from moe_train.tracking.mirror import Ending, Mirror
from moe_train.tracking.mlflow_destination import CLIENT_SETTINGS
from moe_train.tracking.passwords import printing_no_password, without_password
from moe_train.tracking.trackers import TRACKERS, Tracker

LINK = "link "
_POLL_SECONDS = 2
_MOST_REASON_CHARACTERS = 300


class Order(NamedTuple):
    """What a feeder is to do. It travels as JSON."""

    folder: str
    ending: str
    variables: dict[str, str]  # for its environment
    log: str  # the file for its output


def feed(
    tracker: Tracker, folder: RunFolder, ending: str, tell: Callable[[str], None]
) -> str | None:
    """Send the folder until the run ends. Return what failed, or None."""
    culprit = ""
    try:
        mirror_class = pkgutil.resolve_name(tracker.mirror)
        if ending == "sweep":
            mirror_class(folder).finish_sweep()
            return None
        # A killed run's feeder may still be at work.
        with FileLock(folder.path / f".{tracker.name}.lock"):
            mirror = mirror_class(folder)
            _follow(mirror, tell)
            mirror.finish(cast(Ending, os.read(sys.stdin.fileno(), 64).decode() or ending))
            # These come last, since their store may fail or hang while the server works.
            culprit = "its artifact store failed: "
            mirror.send_files()
    except Exception as error:  # noqa: BLE001  (each store and driver raises its own kinds)
        traceback.print_exc()
        reason = without_password(first_line(error)) or type(error).__name__
        return culprit + reason[:_MOST_REASON_CHARACTERS]
    return None


def _follow(mirror: Mirror, tell: Callable[[str], None]) -> None:
    """Keep sending until the run has ended, and once more."""
    told = None
    has_ended = False
    while True:
        mirror.send()
        link = mirror.link()
        if link and link != told:
            tell(LINK + link)
            told = link
        if has_ended:
            return
        has_ended = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])


def _write_line(descriptor: int, line: str) -> None:
    with suppress(BrokenPipeError):  # the trainer was killed, and its run is still to be sent
        os.write(descriptor, f"{line}\n".encode(errors="backslashreplace"))


def _import_ahead(tracker: Tracker) -> None:
    """Import the tracker, without the garbage collector walking its objects now or at the exit."""
    gc.disable()
    with suppress(Exception):  # `feed` meets the same error, and then has a log for it
        pkgutil.resolve_name(tracker.mirror)
    gc.freeze()
    gc.enable()


def main(tracker_name: str, descriptor: str) -> int:
    # A scheduler signals all of a job's processes, and this one has yet to record the end.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.nice(5)
    for name, value in CLIENT_SETTINGS.items():
        os.environ.setdefault(name, value)
    # W&B starts a process of its own, which must not write to the trainer's pipe or hold it open.
    tell = partial(_write_line, os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    tracker = TRACKERS[tracker_name]
    _import_ahead(tracker)
    with os.fdopen(int(descriptor)) as pipe:
        text = pipe.read()
    if not text:  # the run never began
        return 0
    order = Order(*json.loads(text))
    os.environ.update(order.variables)
    with Path(order.log).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    with printing_no_password(sys.stderr):
        failure = feed(tracker, RunFolder(Path(order.folder)), order.ending, tell)
    if failure:
        tell(failure)
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

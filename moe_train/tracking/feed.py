"""The trainer's end of the trackers: for each, it runs a process that sends the run's folder there.

In a process of its own, a tracker's imports, database and network can neither slow nor stop a step.
That feeder ends at its first error. A new one finds out how far the last one got, so an outage and
a crash have the same remedy: start another.
"""

import json
import logging
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.files import writing
from moe_train.progress import progress
from moe_train.tracking.console import Console
from moe_train.tracking.feeder import LINK, Order
from moe_train.tracking.mirror import Ending
from moe_train.tracking.mlflow_destination import child_environment
from moe_train.tracking.trackers import MLFLOW, Tracker, program

logger = logging.getLogger(__name__)

FINAL_WAIT_SECONDS = 120
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5, 120  # seconds between feeders. Each pays for its imports

_waiting: dict[str, "_Feed"] = {}  # by their trackers' names


@contextmanager
def standing_by(trackers: Iterable[Tracker]) -> Iterator[None]:
    """Start the feeders of a run that is about to begin, so that they import while it does."""
    try:
        for tracker in trackers:
            _waiting[tracker.name] = _Feed(tracker)
        yield
    finally:
        while _waiting:
            _waiting.popitem()[1].dismiss()


@contextmanager
def feeding(
    tracker: Tracker, folder: RunFolder, config: Config, console: Console
) -> Iterator[None]:
    """Send the folder to a tracker as it grows, and print the way to its dashboard.

    How the block ends becomes the run's status there.
    """
    variables = tracker.prepare(folder, config.log)
    links: list[str] = []

    def announce(link: str | None) -> None:
        if link and link not in links:
            links.append(link)
            console.line(tracker.name, link)

    announce(tracker.how_to_open(folder))
    log = _new_log(tracker, folder.path)
    feed = _waiting.pop(tracker.name, None) or _Feed(tracker)
    feed.begin(Order(str(folder.path), "KILLED", variables, log), announce)
    ending: Ending = "FAILED"
    try:
        yield
        ending = "FINISHED"
    except (KeyboardInterrupt, SystemExit):
        ending = "KILLED"
        raise
    finally:
        with progress(f"sending the run to {tracker.title}"):
            failure = feed.finish(ending)
        if failure:
            logger.warning(
                "%s does not have the whole run: %s (see %s). metrics.jsonl does; to send the "
                "rest, run: %s",
                tracker.title,
                failure,
                log,
                _command_to_resend(folder, config),
            )
    if links:
        console.text(f"See the run in {tracker.title}", f"  {links[-1]}")


def finish_sweep(trial: RunFolder) -> None:
    """Give the MLflow run under which a sweep's trials nest its report, and end it."""
    log = _new_log(MLFLOW, trial.sweep.parent)
    feeder = _Feeder(MLFLOW)
    feeder.give(Order(str(trial.path), "sweep", child_environment(), log))
    if failure := _wait_for(feeder.process, logger.info, FINAL_WAIT_SECONDS):
        logger.warning("MLflow does not have the sweep's report: %s (see %s)", failure, log)


class _Feeder:
    """A feeder's process, which waits for its order."""

    def __init__(self, tracker: Tracker, stdin: int = subprocess.DEVNULL) -> None:
        its_end, self.our_end = os.pipe()
        # -P keeps out the modules of the working folder, which may be a run from anyone.
        module = [sys.executable, "-P", "-m", "moe_train.tracking.feeder"]
        self.process = subprocess.Popen(
            [*module, tracker.name, str(its_end)],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[its_end],
            encoding="utf-8",
            start_new_session=True,  # so that it outlives a Ctrl-C, and records it
        )
        os.close(its_end)

    def give(self, order: Order) -> None:
        # Waiting for one that has died reports that.
        with suppress(BrokenPipeError), os.fdopen(self.our_end, "w") as pipe:
            json.dump(order, pipe)


class _Feed(threading.Thread):
    """Keeps a feeder going until the run ends.

    Each feeder listens on one pipe, which closes when the run ends, also if this process is killed.
    """

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(daemon=True)
        self._tracker = tracker
        self._listening_end, self._telling_end = os.pipe()
        self._has_ended = threading.Event()
        self._is_complete = False
        self._feeder = _Feeder(tracker, self._listening_end)

    def begin(self, order: Order, announce: Callable[[str], None]) -> None:
        self._order = order
        self._announce = announce
        self._feeder.give(order)
        self.start()

    def dismiss(self) -> None:
        """End it in place of beginning."""
        with self._feeder.process as process:
            process.kill()
        for descriptor in (self._feeder.our_end, self._listening_end, self._telling_end):
            os.close(descriptor)

    def run(self) -> None:
        pause = _SHORTEST_PAUSE
        started = time.monotonic()
        while failure := _wait_for(self._feeder.process, self._announce):
            if time.monotonic() - started > _LONGEST_PAUSE:  # it had worked, so this is news
                pause = _SHORTEST_PAUSE
            if pause == _SHORTEST_PAUSE and not self._has_ended.is_set():
                logger.warning(
                    "%s failed, and will be tried again while training goes on: %s",
                    self._tracker.title,
                    failure,
                )
            if self._has_ended.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
            started = time.monotonic()
            self._feeder = _Feeder(self._tracker, self._listening_end)
            self._feeder.give(self._order)
        self._is_complete = True

    def finish(self, ending: Ending) -> str | None:
        """End the run in that way. Return why the tracker lacks some of it, or None."""
        deadline = time.monotonic() + FINAL_WAIT_SECONDS
        self._has_ended.set()
        os.write(self._telling_end, ending.encode())
        os.close(self._telling_end)
        self.join(FINAL_WAIT_SECONDS)
        self._feeder.process.kill()
        self.join()
        os.close(self._listening_end)
        if self._is_complete:
            return None
        last_feeder = _Feeder(self._tracker)
        last_feeder.give(self._order._replace(ending=ending))
        return _wait_for(last_feeder.process, self._announce, max(0, deadline - time.monotonic()))


def _wait_for(
    feeder: "subprocess.Popen[str]",
    announce: Callable[[str], None],
    seconds: float = threading.TIMEOUT_MAX,
) -> str | None:
    """Return why a feeder failed, or None if it sent everything. One that is late is killed."""
    assert feeder.stdout
    reason = ""
    started = time.monotonic()
    timer = threading.Timer(seconds, feeder.kill)
    timer.daemon = True
    timer.start()
    with feeder:
        for line in map(str.strip, feeder.stdout):
            if line.startswith(LINK):
                announce(line.removeprefix(LINK))
            else:
                reason = line
    timer.cancel()
    if feeder.returncode == 0:
        return None
    if time.monotonic() - started >= seconds:
        return f"it took over {FINAL_WAIT_SECONDS} s"
    return reason or f"the process that feeds it died ({feeder.returncode})"


def _new_log(tracker: Tracker, folder: Path) -> str:
    path = folder / f"{tracker.name}.log"
    with writing(path):
        path.write_bytes(b"")
    return str(path)


def _command_to_resend(folder: RunFolder, config: Config) -> str:
    """Return the command that resumes the run on one process."""
    command = [program("moe-train"), "train", str(folder.config)]
    if config.train.expert_parallel > 1:
        command.append("train.expert_parallel=1")
    if config.train.sequence_parallel > 1:
        command.append("train.sequence_parallel=1")
    if config.run.resume != "auto":
        command.append("run.resume=auto")
    return shlex.join(command)

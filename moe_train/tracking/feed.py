"""The trainer's end of the trackers: for each, it runs a process that sends the run's folder there.

In a process of its own, a tracker's imports, database and network can neither slow nor stop a step.
That feeder ends at its first error. A new one finds out how far the last one got, so an outage and
a crash have the same remedy: start another.
"""

import logging
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.files import writing
from moe_train.tracking.console import Console
from moe_train.tracking.feeder import LINK
from moe_train.tracking.mirror import Ending
from moe_train.tracking.mlflow_destination import child_environment
from moe_train.tracking.trackers import MLFLOW, Tracker, program

logger = logging.getLogger(__name__)

FINAL_WAIT_SECONDS = 120
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5, 120  # seconds between feeders. Each pays for its imports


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
    with _open_log(tracker, folder.path) as log:
        feed = _Feed(_Command(tracker, folder, variables, log), announce)
        feed.start()
        ending: Ending = "FAILED"
        try:
            yield
            ending = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            ending = "KILLED"
            raise
        finally:
            failure = feed.finish(ending)
            if failure:
                logger.warning(
                    "%s does not have the whole run: %s (see %s). metrics.jsonl does; to send "
                    "the rest, run: %s",
                    tracker.title,
                    failure,
                    log.name,
                    _command_to_resend(folder, config),
                )
    if links:
        console.text(f"See the run in {tracker.title}", f"  {links[-1]}")


def finish_sweep(trial: RunFolder) -> None:
    """Give the MLflow run under which a sweep's trials nest its report, and end it."""
    with _open_log(MLFLOW, trial.sweep.parent) as log:
        feeder = _Command(MLFLOW, trial, child_environment(), log).start("sweep")
        failure = _wait_for(feeder, logger.info, FINAL_WAIT_SECONDS)
    if failure:
        logger.warning("MLflow does not have the sweep's report: %s (see %s)", failure, log.name)


class _Command(NamedTuple):
    """What each feeder of one run and one tracker is started with."""

    tracker: Tracker
    folder: RunFolder
    variables: dict[str, str]
    log: TextIO

    def start(self, ending: str, stdin: int = subprocess.DEVNULL) -> "subprocess.Popen[str]":
        """Start a feeder, whose module describes the arguments."""
        # -P keeps out the modules of the working folder, which may be a run from anyone.
        module = [sys.executable, "-P", "-m", "moe_train.tracking.feeder"]
        return subprocess.Popen(
            [*module, self.tracker.name, str(self.folder.path), ending],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=self.log,
            encoding="utf-8",
            env=os.environ | self.variables,
            start_new_session=True,  # so that it outlives a Ctrl-C, and records it
        )


class _Feed(threading.Thread):
    """Keeps a feeder going until the run ends.

    Each feeder listens on one pipe, which closes when the run ends, also if this process is killed.
    """

    def __init__(self, command: _Command, announce: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._command = command
        self._announce = announce
        self._listening_end, self._telling_end = os.pipe()
        self._has_ended = threading.Event()
        self._is_complete = False
        self._feeder = command.start("KILLED", self._listening_end)

    def run(self) -> None:
        pause = _SHORTEST_PAUSE
        started = time.monotonic()
        while failure := _wait_for(self._feeder, self._announce):
            if time.monotonic() - started > _LONGEST_PAUSE:  # it had worked, so this is news
                pause = _SHORTEST_PAUSE
            if pause == _SHORTEST_PAUSE and not self._has_ended.is_set():
                logger.warning(
                    "%s failed, and will be tried again while training goes on: %s",
                    self._command.tracker.title,
                    failure,
                )
            if self._has_ended.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
            started = time.monotonic()
            self._feeder = self._command.start("KILLED", self._listening_end)
        self._is_complete = True

    def finish(self, ending: Ending) -> str | None:
        """End the run in that way. Return why the tracker lacks some of it, or None."""
        deadline = time.monotonic() + FINAL_WAIT_SECONDS
        self._has_ended.set()
        os.write(self._telling_end, ending.encode())
        os.close(self._telling_end)
        self.join(FINAL_WAIT_SECONDS)
        self._feeder.kill()
        self.join()
        os.close(self._listening_end)
        if self._is_complete:
            return None
        last_feeder = self._command.start(ending)
        return _wait_for(last_feeder, self._announce, max(0, deadline - time.monotonic()))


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


def _open_log(tracker: Tracker, folder: Path) -> TextIO:
    path = folder / f"{tracker.name}.log"
    with writing(path):
        return path.open("w")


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

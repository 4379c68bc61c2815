"""The trainer's end of MLflow: runs the process that sends a run's folder there.

In a process of its own, MLflow's imports, database and network can neither slow nor stop a step.
That feeder ends at its first error. A new one asks MLflow how far the last one got, so an outage
and a crash have the same remedy: start another.
"""

import logging
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.files import writing
from moe_train.tracking.mlflow_destination import (
    child_environment,
    settle_destination,
    tracking_uri,
)
from moe_train.tracking.passwords import masked_uri

logger = logging.getLogger(__name__)

FINAL_WAIT_SECONDS = 120
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5, 120  # seconds between feeders. Each pays for MLflow's import
_LOG = "mlflow.log"


@contextmanager
def feeding_mlflow(folder: RunFolder, config: Config) -> Iterator[None]:
    """Send the folder to MLflow as it grows. How the block ends becomes the run's status there."""
    settle_destination(folder, config.log.experiment)
    with _open_log(folder.path) as log:
        feed = _Feed(folder, log)
        feed.start()
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            failure = feed.finish(status)
            if failure:
                logger.warning(
                    "MLflow does not have the whole run: %s (see %s). metrics.jsonl does; to send "
                    "the rest, run: %s",
                    failure,
                    log.name,
                    _command_to_resend(folder, config),
                )


def finish_sweep(trial: RunFolder) -> None:
    """Give the run under which a sweep's trials nest its report, and end it."""
    with _open_log(trial.sweep.parent) as log:
        failure = _wait_for(_start_feeder(trial, "sweep", log), FINAL_WAIT_SECONDS)
    if failure:
        logger.warning("MLflow does not have the sweep's report: %s (see %s)", failure, log.name)


def how_to_open(folder: RunFolder) -> str:
    """Return the server's address, or the command that shows a local database."""
    uri = masked_uri(tracking_uri(folder))
    if uri.startswith(("http://", "https://", "databricks")):
        return uri
    return shlex.join([_program("mlflow"), "ui", "--backend-store-uri", uri])


class _Feed(threading.Thread):
    """Keeps a feeder going until the run ends.

    Each feeder listens on one pipe, which closes when the run ends, also if this process is killed.
    """

    def __init__(self, folder: RunFolder, log: TextIO) -> None:
        super().__init__(daemon=True)
        self._folder = folder
        self._log = log
        self._listening_end, self._telling_end = os.pipe()
        self._has_ended = threading.Event()
        self._is_complete = False
        self._feeder = _start_feeder(folder, "KILLED", log, self._listening_end)

    def run(self) -> None:
        pause = _SHORTEST_PAUSE
        started = time.monotonic()
        while failure := _wait_for(self._feeder):
            if time.monotonic() - started > _LONGEST_PAUSE:  # it had worked, so this is news
                pause = _SHORTEST_PAUSE
            if pause == _SHORTEST_PAUSE and not self._has_ended.is_set():
                logger.warning(
                    "MLflow failed, and will be tried again while training goes on: %s", failure
                )
            if self._has_ended.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)
            started = time.monotonic()
            self._feeder = _start_feeder(self._folder, "KILLED", self._log, self._listening_end)
        self._is_complete = True

    def finish(self, status: str) -> str | None:
        """End the run with that status. Return why MLflow lacks some of it, or None."""
        deadline = time.monotonic() + FINAL_WAIT_SECONDS
        self._has_ended.set()
        os.write(self._telling_end, status.encode())
        os.close(self._telling_end)
        self.join(FINAL_WAIT_SECONDS)
        self._feeder.kill()
        self.join()
        os.close(self._listening_end)
        if self._is_complete:
            return None
        last_feeder = _start_feeder(self._folder, status, self._log)
        return _wait_for(last_feeder, max(0, deadline - time.monotonic()))


def _start_feeder(
    folder: RunFolder, ending: str, log: TextIO, stdin: int = subprocess.DEVNULL
) -> "subprocess.Popen[str]":
    """Start a feeder, whose module describes the arguments."""
    # -P keeps out the modules of the working folder, which may be a run from anyone.
    module = [sys.executable, "-P", "-m", "moe_train.tracking.mlflow_feeder"]
    return subprocess.Popen(
        [*module, str(folder.path), ending],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        env=os.environ | child_environment(),
        start_new_session=True,  # so that it outlives a Ctrl-C, and records it
    )


def _wait_for(feeder: "subprocess.Popen[str]", seconds: float | None = None) -> str | None:
    """Return why a feeder failed, or None if it sent everything. One that is late is killed."""
    with feeder:
        try:
            reason, _ = feeder.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            feeder.kill()
            return f"it took over {FINAL_WAIT_SECONDS} s"
    if feeder.returncode == 0:
        return None
    return reason.strip() or f"the process that feeds it died ({feeder.returncode})"


def _open_log(folder: Path) -> TextIO:
    with writing(folder / _LOG):
        return (folder / _LOG).open("w")


def _command_to_resend(folder: RunFolder, config: Config) -> str:
    """Return the command that resumes the run on one process."""
    command = [_program("moe-train"), "train", str(folder.config)]
    if config.train.expert_parallel > 1:
        command.append("train.expert_parallel=1")
    if config.train.sequence_parallel > 1:
        command.append("train.sequence_parallel=1")
    if config.run.resume != "auto":
        command.append("run.resume=auto")
    return shlex.join(command)


def _program(name: str) -> str:
    """Return how the user's shell finds a command of this environment, activated or not."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

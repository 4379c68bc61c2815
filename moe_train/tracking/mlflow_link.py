"""The trainer's end of MLflow: starts the process that sends a run there, and waits for it.

In a process of its own, MLflow's imports, database and network can neither slow nor stop a step.
"""

import logging
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
_RESTART_SECONDS = 1  # doubled at each death
# -P keeps out the modules of the working folder, which may be a run from anyone.
_FEEDER = sys.executable, "-P", "-m", "moe_train.tracking.mlflow_feeder"
_LOG = "mlflow.log"


def how_to_open(folder: RunFolder) -> str:
    """A command to run, or a server's address."""
    uri = masked_uri(tracking_uri(folder))
    if uri.startswith(("http://", "https://", "databricks")):
        return uri
    return shlex.join([program("mlflow"), "ui", "--backend-store-uri", uri])


def program(name: str) -> str:
    """How the user's shell finds a command of this environment, which may not be activated."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@contextmanager
def feeding_mlflow(folder: RunFolder, config: Config) -> Iterator[None]:
    settle_destination(folder, config.log.experiment)
    with _log_in(folder.path) as log:
        supervisor = _Supervisor(folder, log)
        supervisor.start()
        status = "FAILED"
        try:
            yield
            status = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            if not supervisor.finish(status):
                _warn_of_the_gap(folder, config)


def _warn_of_the_gap(folder: RunFolder, config: Config) -> None:
    command = [program("moe-train"), "train", str(folder.config)]
    command += ["train.expert_parallel=1"] * (config.train.expert_parallel > 1)
    command += ["train.sequence_parallel=1"] * (config.train.sequence_parallel > 1)
    command += ["run.resume=auto"] * (config.run.resume != "auto")
    logger.warning(
        "MLflow does not have the whole run (see %s). metrics.jsonl does; to send the rest, run: "
        "%s",
        folder.path / _LOG,
        shlex.join(command),
    )


def finish_sweep(trial: RunFolder) -> None:
    """Give the run under which the trials nest its report, and end it."""
    command = [*_FEEDER, str(trial.path), "sweep"]
    with _log_in(trial.sweep.parent) as log:
        try:
            subprocess.run(command, stdout=log, stderr=log, timeout=FINAL_WAIT_SECONDS, check=True)
        except subprocess.SubprocessError:
            logger.warning("MLflow does not have the sweep's report (see %s)", log.name)


def _log_in(folder: Path) -> TextIO:
    with writing(folder / _LOG):
        return (folder / _LOG).open("w")


class _Supervisor(threading.Thread):
    """Passes on the feeder's warnings, and starts another feeder if it dies."""

    def __init__(self, folder: RunFolder, log: TextIO) -> None:
        super().__init__(daemon=True)
        self._start_feeder = partial(
            subprocess.Popen,
            [*_FEEDER, str(folder.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | child_environment(),
            start_new_session=True,  # so that it outlives a Ctrl-C, and records it
        )
        self._feeder = self._start_feeder()
        self._status, self._ended = "", threading.Event()
        self._lock, self._given_up = threading.Lock(), False

    def run(self) -> None:
        pause, is_last = _RESTART_SECONDS, False
        while (code := self._relay()) and not (is_last or self._given_up):
            if code > 0 and self._ended.is_set():
                return  # it has tried, and said why it failed
            logger.warning("the process that feeds MLflow died (%d); starting another", code)
            self._ended.wait(pause := 2 * pause)
            with self._lock:
                self._tell()  # closes the dead one's pipe
                self._feeder = self._start_feeder()
                if is_last := self._ended.is_set():
                    self._tell()

    def finish(self, status: str) -> bool:
        """Whether MLflow has got everything."""
        with self._lock:
            self._status = status
            self._ended.set()
            self._tell()
        self.join(FINAL_WAIT_SECONDS)
        self._given_up = True
        while self.is_alive():
            self._feeder.kill()
            self.join(1)
        return self._feeder.returncode == 0

    def _relay(self) -> int:
        """Until the feeder ends, with the exit code that this returns."""
        assert self._feeder.stdout
        with self._feeder.stdout as lines:
            for line in lines:
                logger.warning("%s", line.strip())
        return self._feeder.wait()

    def _tell(self) -> None:
        assert self._feeder.stdin
        if not self._feeder.stdin.closed:
            with suppress(BrokenPipeError), self._feeder.stdin as orders:  # its exit code tells
                orders.write(self._status)

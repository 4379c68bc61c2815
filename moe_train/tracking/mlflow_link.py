"""The trainer's end of MLflow: starts the process that sends a run there, and waits for it.

In a process of its own, MLflow's imports, database and network can neither slow nor stop a step.
"""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config

logger = logging.getLogger(__name__)

FINAL_WAIT_SECONDS = 120


def local_database(folder: RunFolder) -> Path | None:
    """The sqlite file beside the run folder, unless the user has named a server."""
    if os.environ.get("MLFLOW_TRACKING_URI"):
        return None
    return folder.path.absolute().parent / "mlflow.db"


def tracking_uri(folder: RunFolder) -> str:
    if (database := local_database(folder)) is None:
        return os.environ["MLFLOW_TRACKING_URI"]
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def how_to_open(folder: RunFolder) -> str:
    """A command to run, or a server's address."""
    uri = without_password(tracking_uri(folder))
    if uri.startswith(("http://", "https://", "databricks")):
        return uri
    return shlex.join([program("mlflow"), "ui", "--backend-store-uri", uri])


def program(name: str) -> str:
    """How the user's shell finds a command of this environment, which may not be activated."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def without_password(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


@contextmanager
def feeding_mlflow(folder: RunFolder, config: Config) -> Iterator[None]:
    with (folder.path / "mlflow.log").open("w") as log:
        feeder = subprocess.Popen(
            [sys.executable, "-m", "moe_train.tracking.mlflow_feeder", str(folder.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # so that it outlives a Ctrl-C, and records it
        )
    relay = threading.Thread(target=_relay, args=[feeder], daemon=True)
    relay.start()
    status = "FAILED"
    try:
        yield
        status = "FINISHED"
    except (KeyboardInterrupt, SystemExit):
        status = "KILLED"
        raise
    finally:
        _finish(feeder, status)
        relay.join()
        if feeder.returncode:
            command = [program("moe-train"), "train", str(folder.config)]
            command += ["train.expert_parallel=1"] * (config.train.expert_parallel > 1)
            command += ["run.resume=auto"] * (config.run.resume != "auto")
            logger.warning(
                "MLflow does not have the whole run (see %s). metrics.jsonl does; to send the "
                "rest, run: %s",
                folder.path / "mlflow.log",
                shlex.join(command),
            )


def finish_sweep(trial: RunFolder) -> None:
    """Give the run under which the trials nest its report, and end it."""
    command = [sys.executable, "-m", "moe_train.tracking.mlflow_feeder", str(trial.path), "sweep"]
    with (path := trial.sweep.with_name("mlflow.log")).open("w") as log:
        try:
            subprocess.run(command, stdout=log, stderr=log, timeout=FINAL_WAIT_SECONDS, check=True)
        except subprocess.SubprocessError:
            logger.warning("MLflow does not have the sweep's report (see %s)", path)


def _relay(feeder: subprocess.Popen[str]) -> None:
    assert feeder.stdout
    with feeder.stdout as lines:
        for line in lines:
            logger.warning("%s", line.strip())


def _finish(feeder: subprocess.Popen[str], status: str) -> None:
    assert feeder.stdin
    with suppress(BrokenPipeError), feeder.stdin as orders:  # its exit code tells if it died
        orders.write(status)
    try:
        feeder.wait(FINAL_WAIT_SECONDS)
    except subprocess.TimeoutExpired:
        feeder.kill()
        feeder.wait()

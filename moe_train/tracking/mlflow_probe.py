"""Asks MLflow one question, from a process that can be ended if no answer comes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moe_train.errors import first_line
from moe_train.tracking.mlflow_destination import CLIENT_SETTINGS, sqlite_uri, users_store
from moe_train.tracking.passwords import masked_uri, without_password

_SERVER_SECONDS = 30
_LOCAL_SECONDS = 180  # to make a new database's tables, on a machine that may be busy
_SERVER_FIX = (
    "check MLFLOW_TRACKING_URI and its credentials, or unset it for a local database. "
    "Training goes on without it"
)


@contextmanager
def probing_mlflow() -> Iterator[Callable[[], tuple[str, str | None]]]:
    """Ask now, and yield a function that waits and returns what happened, with any fix."""
    store = users_store()
    name = masked_uri(store) if store else "a local database"
    fix = _SERVER_FIX if store else "reinstall MLflow, or train with log.mlflow=false"
    seconds = _SERVER_SECONDS if store else _LOCAL_SECONDS

    def answer() -> tuple[str, str | None]:
        try:
            output = process.communicate(timeout=seconds)[0].strip()
        except subprocess.TimeoutExpired:
            return f"{name} gave no answer in {seconds} s", fix
        if process.returncode:
            return f"{name}: {without_password(output) or 'the client crashed'}", fix
        return f"{name} answers", None

    with tempfile.TemporaryDirectory() as folder:
        uri = store or sqlite_uri(Path(folder, "mlflow.db"))
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env={**CLIENT_SETTINGS, **os.environ, "MLFLOW_TRACKING_URI": uri},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # its log of tables made and of attempts
            text=True,
        ) as process:
            try:
                yield answer
            finally:
                process.kill()


if __name__ == "__main__":
    try:
        from mlflow import MlflowClient

        MlflowClient().search_experiments(max_results=1)
    except Exception as error:  # noqa: BLE001  (each kind of store raises its own)
        print(first_line(error) or type(error).__name__)
        sys.exit(1)

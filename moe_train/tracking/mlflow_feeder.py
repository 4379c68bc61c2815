"""The process that copies a run folder to MLflow as it grows.

It runs until its standard input closes, and reads the run's last status from it. What it prints
is a warning for the user. With `sweep` after the folder, it only ends the sweep that the run is in.
"""

import os
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from moe_train.config.run_folder import RunFolder
from moe_train.tracking.mlflow_link import without_password

_POLL_SECONDS, _RETRY_SECONDS = 2, 5
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # We retry for as long as the run lasts, so one attempt should fail quickly.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


def feed(folder: RunFolder) -> bool:
    """Whether MLflow got everything."""
    from moe_train.tracking.mlflow_mirror import MlflowMirror

    status: list[str] = []
    listener = threading.Thread(target=lambda: status.append(sys.stdin.read() or "KILLED"))
    listener.start()
    mirror, failing = None, False
    while True:
        last = not listener.is_alive()
        try:
            mirror = mirror or MlflowMirror(folder)
            mirror.send()
            if last:
                mirror.finish(status[0])
            failing = False
        except Exception as error:  # noqa: BLE001  (each store and driver raises its own kinds)
            if not failing:
                _report(error)
            mirror, failing = None, True  # a new one asks MLflow how far it got
        if last:
            return not failing
        listener.join(_RETRY_SECONDS if failing else _POLL_SECONDS)


def _report(error: Exception) -> None:
    print(without_password(traceback.format_exc()), file=sys.stderr)
    reason = without_password(str(error)).partition("\n")[0][:300]
    with suppress(BrokenPipeError):  # the trainer is gone, and the log has it
        print(
            f"MLflow failed, and will be tried again while training goes on: {reason}", flush=True
        )


if __name__ == "__main__":
    os.nice(5)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    run_folder = RunFolder(Path(sys.argv[1]))
    if sys.argv[2:] == ["sweep"]:
        from moe_train.tracking.mlflow_mirror import MlflowMirror

        MlflowMirror(run_folder).finish_sweep()
        sys.exit()
    with FileLock(run_folder.path / ".mlflow.lock"):  # a killed run's feeder may still be at work
        sys.exit(not feed(run_folder))

"""The process that copies a run folder to MLflow as it grows.

It runs until its standard input closes, and reads the run's last status from it. What it prints
is a warning for the user. With `sweep` after the folder, it only ends the sweep that the run is in.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from moe_train.config.run_folder import RunFolder
from moe_train.errors import first_line
from moe_train.tracking.mlflow_destination import CLIENT_SETTINGS
from moe_train.tracking.passwords import printing_no_password, without_password

_POLL_SECONDS, _RETRY_SECONDS = 2, 5
_WILL_RETRY = "MLflow failed, and will be tried again while training goes on"
_NO_ARTIFACTS = "MLflow's artifact store failed, which does not hold up the metrics"


def feed(folder: RunFolder) -> bool:
    """Whether MLflow got everything."""
    from moe_train.tracking.mlflow_mirror import MlflowMirror

    status: list[str] = []
    listener = threading.Thread(
        target=lambda: status.append(os.read(0, 64).decode() or "KILLED"), daemon=True
    )
    listener.start()
    mirror, uploader, failing = None, None, False
    while True:
        last = not listener.is_alive()
        try:
            mirror = mirror or MlflowMirror(folder)
            mirror.send()
            if last:
                mirror.finish(status[0])
            elif uploader is None:  # in a thread, since an artifact store may hang for minutes
                uploader = threading.Thread(target=_upload, args=[mirror.send_config], daemon=True)
                uploader.start()
            failing = False
        except Exception as error:  # noqa: BLE001  (each store and driver raises its own kinds)
            if not failing:
                _report(_WILL_RETRY, error)
            mirror, failing = None, True  # a new one asks MLflow how far it got
        if last:
            break
        listener.join(_RETRY_SECONDS if failing else _POLL_SECONDS)
    if uploader:
        uploader.join()
    return mirror is not None and _upload(mirror.send_config) and _upload(mirror.send_report)


def _upload(send: Callable[[], None]) -> bool:
    try:
        send()
    except Exception as error:  # noqa: BLE001  (as above)
        _report(_NO_ARTIFACTS, error)
        return False
    return True


def _report(what: str, error: Exception) -> None:
    print(traceback.format_exc(), file=sys.stderr)
    with suppress(BrokenPipeError):  # the trainer is gone, and the log has it
        reason = without_password(first_line(error))[:300]
        print(f"{what}: {reason}", file=sys.__stdout__, flush=True)


def _main(folder: RunFolder, is_sweep: bool) -> bool:
    try:
        if is_sweep:
            from moe_train.tracking.mlflow_mirror import MlflowMirror

            MlflowMirror(folder).finish_sweep()
            return True
        with FileLock(folder.path / ".mlflow.lock"):  # a killed run's feeder may still be at work
            return feed(folder)
    except Exception as error:  # noqa: BLE001  (Python would print it with the password)
        _report("MLflow failed", error)
        return False


if __name__ == "__main__":
    # A scheduler signals all of a job's processes, and this one has yet to record the end.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.nice(5)
    for name, value in CLIENT_SETTINGS.items():
        os.environ.setdefault(name, value)
    with printing_no_password(sys.stderr):
        sys.exit(not _main(RunFolder(Path(sys.argv[1])), sys.argv[2:] == ["sweep"]))

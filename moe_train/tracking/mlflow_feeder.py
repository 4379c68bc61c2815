"""The process that copies a run's folder to MLflow: `python -m ...mlflow_feeder FOLDER ENDING`.

It follows the folder until its standard input has the run's last status, or closes, in which case
ENDING is the status. The ending `sweep` only ends the sweep that the run is a trial of. On any
error it prints the reason, in one line, and exits with 1.
"""

import os
import select
import signal
import sys
import traceback
from pathlib import Path

from filelock import FileLock

from moe_train.config.run_folder import RunFolder
from moe_train.errors import first_line
from moe_train.tracking.mlflow_destination import CLIENT_SETTINGS
from moe_train.tracking.passwords import printing_no_password, without_password

_POLL_SECONDS = 2
_MOST_REASON_CHARACTERS = 300


def feed(folder: RunFolder, ending: str) -> str | None:
    """Send the folder until the run ends. Return what failed, or None."""
    culprit = ""
    try:
        from moe_train.tracking.mlflow_mirror import MlflowMirror  # once its settings are made

        if ending == "sweep":
            MlflowMirror(folder).finish_sweep()
            return None
        with FileLock(folder.path / ".mlflow.lock"):  # a killed run's feeder may still be at work
            mirror = MlflowMirror(folder)
            mirror.send()
            while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                mirror.send()
            mirror.send()
            mirror.finish(os.read(sys.stdin.fileno(), 64).decode() or ending)
            # These come last, since their store may fail or hang while the server works.
            culprit = "its artifact store failed: "
            mirror.send_config()
            mirror.send_report()
    except Exception as error:  # noqa: BLE001  (each store and driver raises its own kinds)
        traceback.print_exc()
        reason = without_password(first_line(error)) or type(error).__name__
        return culprit + reason[:_MOST_REASON_CHARACTERS]
    return None


if __name__ == "__main__":
    # A scheduler signals all of a job's processes, and this one has yet to record the end.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    os.nice(5)
    for name, value in CLIENT_SETTINGS.items():
        os.environ.setdefault(name, value)
    with printing_no_password(sys.stderr):
        failure = feed(RunFolder(Path(sys.argv[1])), sys.argv[2])
    if failure:
        print(failure)
        sys.exit(1)

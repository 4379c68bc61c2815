"""Sends a run to Weights & Biases.

W&B's steps cannot go back, so after a rollback a new W&B run takes the whole history that stands.
"""

import os
import shlex
from pathlib import Path

import wandb
from accelerate.tracking import WandBTracker

from moe_train.config.run_folder import RunFolder
from moe_train.tracking.accelerate_mirror import AccelerateMirror
from moe_train.tracking.mirror import Ending
from moe_train.tracking.mlflow_destination import DEFAULT_EXPERIMENT
from moe_train.tracking.passwords import without_login
from moe_train.tracking.trackers import program

_EXIT_CODES = {"FINISHED": 0, "FAILED": 1, "KILLED": 255}
_UPLOAD_SECONDS = 100  # at the end. W&B's default is to wait for ever


class WandbMirror(AccelerateMirror):
    def __init__(self, folder: RunFolder) -> None:
        # That of a program which has called W&B itself would end with that program.
        os.environ.pop("WANDB_SERVICE", None)
        super().__init__(folder)

    def _open(self) -> tuple[WandBTracker, int]:
        users = wandb.setup().settings  # from W&B's variables and files
        folder = self._folder
        run_id = self._run_id
        name = self._settings["run"]["name"] or users.run_name or folder.path.absolute().name
        if count := len(self._rollbacks):
            run_id += f"-{count}"
            name += f" (rollback {count})"
        sweep_name = folder.sweep.parent.name if folder.sweep.exists() else None
        tracker = WandBTracker(
            users.project or DEFAULT_EXPERIMENT,
            id=run_id,
            name=name,
            group=users.run_group or sweep_name,
            dir=os.environ.get("WANDB_DIR") or str(folder.path.absolute()),
            # Offline there is nobody to ask how far the run got, so each start has all its steps.
            resume=None if users.mode in ("offline", "dryrun") else "allow",
            settings=wandb.Settings(
                # The output and the code would be the feeder's, and a remote may have a token.
                console="off",
                save_code=False,
                disable_git=True,
                x_stats_pid=os.getppid(),
                finish_timeout=_UPLOAD_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        tracker.start()
        tracker.store_init_configuration(self._settings)
        return tracker, tracker.run.step

    def finish(self, ending: Ending) -> None:
        self._tracker.run.finish(_EXIT_CODES[ending])  # Accelerate's own call takes no exit code

    def link(self) -> str | None:
        run = self._tracker.run
        if run.disabled:
            return None
        if run.offline:
            return shlex.join([program("wandb"), "sync", str(Path(run.dir).parent)])
        return without_login(run.url)

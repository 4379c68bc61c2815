"""Gives a new run folder another run's past, so that it resumes from there."""

import json
import shutil
from pathlib import Path

from moe_train.checkpoint.catalog import checkpoint_path
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.files import link_or_copy, publish_folder, remove_folder, write_atomically, writing
from moe_train.tracking.status import Status
from moe_train.training.run_dir.record import forget_after, record_start, run_id


def begin_fork(folder: RunFolder, checkpoint: Checkpoint, fork_from: str) -> None:
    """The checkpoint comes last: a folder that has one needs nothing more of its parent."""
    step, parent = checkpoint.manifest.step, RunFolder(checkpoint.folder.absolute().parents[1])
    origin: dict[str, object] = {"checkpoint": str(checkpoint.folder.absolute()), "step": step}
    origin["fork_from"] = fork_from
    record_start(folder, checkpoint.config(), None, {}, None)
    with writing(folder.path):
        if parent.is_run():  # or the checkpoint has been moved out of it
            origin["id"] = run_id(parent)
            _copy_records(parent, folder, step)
        write_atomically(folder.parent, json.dumps(origin, indent=2) + "\n")
        draft = folder.checkpoints / ".fork.partial"
        remove_folder(draft)
        shutil.copytree(checkpoint.folder, draft, copy_function=link_or_copy)
        publish_folder(draft, checkpoint_path(folder, step))


def _copy_records(parent: RunFolder, folder: RunFolder, step: int) -> None:
    for path in filter(Path.exists, (parent.metrics, parent.loads)):
        shutil.copyfile(path, folder.path / path.name)
    forget_after(folder, step)
    if status := Status.of(parent):
        # The checkpoint's steps were all taken after any rollback to before it.
        rollbacks = [rollback for rollback in status.rollbacks if rollback.to_step < step]
        status.model_copy(update={"rollbacks": rollbacks, "outcome": None}).save(folder)

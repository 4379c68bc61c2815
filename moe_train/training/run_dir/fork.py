"""Gives a new run folder another run's past, so that the run goes on from there."""

import json
import shutil
from pathlib import Path

from moe_train.checkpoint.catalog import checkpoint_path
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.files import link_or_copy, publish_folder, remove_folder, write_atomically, writing
from moe_train.training.run_dir.record import (
    changes_between,
    forget_after,
    note_changes,
    parent_status,
    run_id,
)


def copy_parent(folder: RunFolder, checkpoint: Checkpoint, config: Config) -> None:
    """Copy the parent's records and checkpoint into a folder that has the fork's config already.

    The checkpoint comes last. Until then, the same command or `train RUN` begins the fork again,
    and from then on it needs nothing more of its parent.
    """
    step = checkpoint.manifest.step
    parent = checkpoint.run_folder()
    origin = {"checkpoint": str(checkpoint.folder), "step": step, "fork_from": config.run.fork_from}
    with writing(folder.path):
        if parent:
            origin["id"] = run_id(parent)
            for path in filter(Path.exists, (parent.metrics, parent.loads)):
                shutil.copyfile(path, folder.path / path.name)
            for path in (*parent.answer_files().values(), *parent.sample_files().values()):
                copy = folder.path / path.relative_to(parent.path)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
            forget_after(folder, step)
        if status := parent_status(checkpoint):
            status.save(folder)
        note_changes(folder, step, changes_between(checkpoint.config(), config))
        write_atomically(folder.parent, json.dumps(origin, indent=2) + "\n")
        draft = folder.checkpoints / ".fork.partial"
        remove_folder(draft)
        shutil.copytree(checkpoint.folder, draft, copy_function=link_or_copy)
        publish_folder(draft, checkpoint_path(folder, step))


def forked_from(folder: RunFolder, newest: Checkpoint) -> str | None:
    """Return what a run was forked from, if anything.

    A fork's first checkpoint is its parent's, so only later ones can stand in for fork.json.
    """
    if not folder.parent.exists():
        return newest.config().run.fork_from
    try:
        return str(json.loads(folder.parent.read_bytes())["fork_from"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder.parent} is damaged; delete it") from error

"""Takes a run folder for one run."""

import json
import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from moe_train.checkpoint.catalog import is_checkpoint, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.stored import checkpoint_settings
from moe_train.config.tree import flatten
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.tracking.status import Status
from moe_train.training.run_dir.record import changed_keys

logger = logging.getLogger(__name__)

RUNS = Path("runs")


def claim_folder(config: Config, name: str, held: ExitStack) -> RunFolder:
    """Lock `run.dir` until `held` closes.

    Without one, take the first of runs/NAME, runs/NAME-2, ... that is new, or that holds an
    unfinished run of this very config.
    """
    if config.run.dir is None:
        return next(f for f in _numbered(name) if _is_free_for(f, config) and lock_folder(f, held))

    folder = RunFolder(user_path(config.run.dir).absolute())
    if is_checkpoint(folder.path):
        raise UserError(
            f"run.dir {folder.path} is a checkpoint or an average, which every command would open "
            "in place of the run; choose another"
        )
    used = folder.is_run() or saved_steps(folder)
    if not used and (folder.config.exists() or folder.metrics.exists()):
        raise UserError(
            f"run.dir {folder.path} is not a run folder, and training would overwrite its "
            "config.yaml or metrics.jsonl; choose another"
        )
    if used and config.run.resume == "never":
        raise UserError(f"run.dir {folder.path} holds a run, and run.resume is never")
    if config.run.fork_from and saved_steps(folder) and _parent(folder) != config.run.fork_from:
        raise UserError(
            f"run.dir {folder.path} holds a run that is no fork of {config.run.fork_from}; give "
            "this fork its own"
        )
    if not lock_folder(folder, held):
        raise UserError(f"run.dir {folder.path} is in use by another run; choose another")
    return folder


def unfinished_folders(config: Config, name: str) -> list[RunFolder]:
    """Those that `claim_folder` would resume, in its order, if no other run holds them."""
    used = takewhile(lambda folder: folder.path.exists(), _numbered(name))
    return [f for f in used if not changed_keys(f, config) and _is_unfinished(f)]


def _numbered(name: str) -> Iterator[RunFolder]:
    return (RunFolder(RUNS.absolute() / (name if n == 1 else f"{name}-{n}")) for n in count(1))


def _is_unfinished(folder: RunFolder) -> bool:
    status = Status.of(folder)
    if status is None or status.outcome != "finished":
        return True
    return max(saved_steps(folder), default=0) < status.steps  # it was stopped early


def _parent(folder: RunFolder) -> str | None:
    """Return what the run was forked from. Its checkpoints know that, even if fork.json is lost."""
    settings = checkpoint_settings(folder, f"run.dir {folder.path} has no intact checkpoint")
    fork_from: str | None = settings["run"].get("fork_from")
    if folder.parent.exists():  # the checkpoint that a fork begins with is its parent's
        try:
            fork_from = json.loads(folder.parent.read_bytes())["fork_from"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder.parent} is damaged; delete it") from error
    return fork_from


def check_shared(folder: RunFolder) -> None:
    """Every rank writes its own part of a checkpoint there."""
    if not folder.path.is_dir():
        raise UserError(
            f"{socket.gethostname()} cannot see run.dir {folder.path}; "
            "put it on a file system that all nodes share"
        )


def _is_free_for(folder: RunFolder, config: Config) -> bool:
    if not folder.path.exists():
        return True
    changes = changed_keys(folder, config)
    given = flatten(config.given())
    is_alike = all(key == "model.commit" or key not in given for key in changes)
    if config.run.resume != "auto" or not (is_alike and _is_unfinished(folder)):
        return False
    if changes:
        logger.warning(
            "this is a new run, since the unfinished one differs in %s. To resume that one, run: "
            "moe-train train %s",
            ", ".join(changes),
            folder.path,
        )
    return not changes


def lock_folder(folder: RunFolder, held: ExitStack) -> bool:
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(folder.path / ".lock", timeout=0))
    except Timeout:
        return False
    except OSError as error:
        raise UserError(f"cannot use run.dir {folder.path}: {error.strerror}") from error
    return True

"""Finds the folder for a run, checks that the run may use it, and locks it."""

import logging
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from moe_train.checkpoint.catalog import is_checkpoint, saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.start import Start
from moe_train.config.tree import flatten
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.tracking.status import Status
from moe_train.training.paths import anchor_config
from moe_train.training.request import Request
from moe_train.training.run_dir.record import keys_asked_differently

logger = logging.getLogger(__name__)

RUNS = Path("runs")
_LOCK = ".lock"
_USE_SHARED_STORAGE = "put it on a file system that all nodes share"


def find_unfinished(request: Request) -> RunFolder | None:
    """Return the first of runs/NAME, runs/NAME-2, ... where the same request is unfinished.

    A request that names its `run.dir` has none.
    """
    draft = request.draft.config
    if draft.run.dir or draft.run.resume == "never":
        return None
    given = flatten(draft.given())
    anchored = draft.model_copy(deep=True)
    anchor_config(anchored)
    name = request.layers.default_name(draft)
    for folder in _existing_folders(name):
        differing = keys_asked_differently(folder, anchored, given)
        if given.keys() & differing or not _is_unfinished(folder) or _is_in_use(folder):
            continue
        if not differing:
            return folder
        logger.warning(
            "this is a new run, since the unfinished one differs in %s. To resume that one, run: "
            "moe-train train %s",
            ", ".join(differing),
            folder.path,
        )
    return None


def check_folder(config: Config, start: Start) -> None:
    """Refuse a `run.dir` that holds something which the run must not replace."""
    if config.run.dir is None:
        return
    folder = RunFolder(user_path(config.run.dir).absolute())
    if is_checkpoint(folder.path):
        raise UserError(
            f"run.dir {folder.path} is a checkpoint or an average, which every command would open "
            "in place of the run; choose another"
        )
    holds_run = folder.is_run() or start.kind == "resume"
    if not holds_run and (folder.config.exists() or folder.metrics.exists()):
        raise UserError(
            f"run.dir {folder.path} is not a run folder, and training would overwrite its "
            "config.yaml or metrics.jsonl; choose another"
        )
    if holds_run and config.run.resume == "never":
        raise UserError(f"run.dir {folder.path} holds a run, and run.resume is never")


def claim_folder(config: Config, start: Start, name: str, held: ExitStack) -> RunFolder:
    """Lock `run.dir`, or else the first unused one of runs/NAME-N, until `held` closes."""
    if config.run.dir is None:
        unused = filter(_is_unused, _numbered_folders(name))
        return next(folder for folder in unused if lock_folder(folder, held) and _is_unused(folder))

    folder = RunFolder(Path(config.run.dir))
    if not lock_folder(folder, held):
        raise UserError(f"run.dir {folder.path} is in use by another run; choose another")
    if tuple(folder.checkpoint_folders()) != start.own_checkpoints:
        raise UserError(
            f"another run has saved to run.dir {folder.path} while this one was starting; "
            "start it again, or choose another"
        )
    return folder


def lock_folder(folder: RunFolder, held: ExitStack) -> bool:
    """Lock the folder until `held` closes. Return False if another process holds it."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(folder.path / _LOCK, timeout=0))
    except Timeout:
        return False
    except OSError as error:
        raise UserError(f"cannot use run.dir {folder.path}: {error.strerror}") from error
    return True


def check_shared_start(start: Start, ranks: Ranks) -> None:
    """Refuse ranks that would start in different ways, as when only some see the checkpoints."""
    first, *others = ranks.on_each(lambda: start.kind)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise UserError(
                f"ranks 0 and {rank} differ in how they would start ({first} and {other}); give "
                f"every node the same arguments and run.dir, and {_USE_SHARED_STORAGE}"
            )


def check_shared(folder: RunFolder) -> None:
    """Refuse a folder that this rank cannot see, since each writes its part of a checkpoint."""
    if not folder.path.is_dir():
        host = socket.gethostname()
        raise UserError(f"{host} cannot see run.dir {folder.path}; {_USE_SHARED_STORAGE}")


def _numbered_folders(name: str) -> Iterator[RunFolder]:
    for number in count(1):
        yield RunFolder(RUNS.absolute() / (name if number == 1 else f"{name}-{number}"))


def _existing_folders(name: str) -> list[RunFolder]:
    """Return those of the numbered folders that exist, in order. A user may have deleted some."""
    by_number = {}
    for path in RUNS.absolute().glob("*"):
        if match := re.fullmatch(rf"{re.escape(name)}(?:-([1-9]\d*))?", path.name):
            by_number[int(match[1] or 0)] = RunFolder(path)
    return [by_number[number] for number in sorted(by_number)]


def _is_unused(folder: RunFolder) -> bool:
    """Say whether a folder is new, or has only what a run that failed to start has left."""
    if not folder.path.exists():
        return True
    leftovers = _LOCK, folder.original_draft.name
    return folder.path.is_dir() and all(path.name in leftovers for path in folder.path.iterdir())


def _is_unfinished(folder: RunFolder) -> bool:
    status = Status.of(folder)
    if status is None or status.outcome != "finished":
        return True
    return max(saved_steps(folder), default=0) < status.steps  # it was stopped early


def _is_in_use(folder: RunFolder) -> bool:
    with ExitStack() as briefly:
        return not lock_folder(folder, briefly)

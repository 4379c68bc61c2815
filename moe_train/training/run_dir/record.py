"""Records in a run folder what is about to run there, and loses nothing of what ran before."""

import json
import logging
import shutil
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.checkpoint.catalog import set_aside_later
from moe_train.checkpoint.dynamics import dynamics_path, saved_dynamics
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import OnResume
from moe_train.config.migration import migrated_run_record, migrated_settings
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.start import Start
from moe_train.config.tree import Tree, differences, flatten, read_yaml, to_yaml, without
from moe_train.config.validation import on_resume, validate
from moe_train.errors import UserError
from moe_train.files import publish_folder, remove_folder, write_atomically, writing
from moe_train.tracking.loads import truncate_loads
from moe_train.tracking.metrics_log import MetricsLog, has_steps_after
from moe_train.tracking.status import Status

logger = logging.getLogger(__name__)

Changes = dict[str, tuple[Any, Any]]  # each dotted key's old and new value


class _Record(NamedTuple):
    """What a later start needs of run.json."""

    id: str
    dir: str | None  # where the run last trained
    left_open: Tree  # see `keys_left_open`


def record_start(
    folder: RunFolder,
    config: Config,
    resumed_step: int | None,
    facts: dict[str, str],
    deepspeed: Tree | None,
    left_open: Tree,
) -> None:
    """Write run.json and config.yaml, and drop the records of steps that will be taken again.

    The run keeps its id, and with it its MLflow run, unless its history parts from that run's.

    Args:
        resumed_step: of the folder's checkpoint that the run resumes. None if it has none.
    """
    earlier = _read_record(folder) if folder.is_run() else None
    changes = _changes_in(folder, config)
    is_resume = resumed_step is not None
    repeats_steps = has_steps_after(folder.metrics, resumed_step or 0)
    if is_resume:
        parts_ways = repeats_steps and OnResume.STEERS in map(on_resume, changes)
    else:
        parts_ways = bool(changes)
    if earlier and not parts_ways and not _is_copy(folder, earlier):
        identifier = earlier.id
    else:
        identifier = uuid.uuid4().hex
    still_open = without(earlier.left_open, changes) if earlier else {}
    record = {
        "id": identifier,
        "dir": config.run.dir,
        "facts": facts,
        "deepspeed": deepspeed,
        "left_open": still_open | left_open,
    }

    if repeats_steps and (parts_ways or not is_resume):
        aside = keep_abandoned(folder)
        logger.warning("the last attempt's steps will be redone; its metrics are kept in %s", aside)
    if resumed_step is None:
        _remove_earlier_attempt(folder, keeps_status=not parts_ways)
    else:
        note_changes(folder, resumed_step, changes)
    write_atomically(folder.record, json.dumps(record, indent=2) + "\n")
    write_atomically(folder.config, to_yaml(config.model_dump(mode="json")))
    set_aside_later(folder, resumed_step or 0)
    forget_after(folder, resumed_step)


def earlier_status(config: Config, start: Start, continued: Checkpoint | None) -> Status | None:
    """Return the status whose rollbacks still hold for a run that is about to start."""
    if continued and start.kind == "fork":
        return parent_status(continued)
    folder = RunFolder(Path(str(config.run.dir)))
    if not continued and _changes_in(folder, config):  # the last attempt was another run
        return None
    return Status.of(folder)


def parent_status(checkpoint: Checkpoint) -> Status | None:
    """Return the status that a fork of this checkpoint begins with."""
    parent = checkpoint.run_folder()
    status = Status.of(parent) if parent else None
    if status is None:
        return None
    # The checkpoint's steps were all taken after any rollback to before it.
    step = checkpoint.manifest.step
    rollbacks = [rollback for rollback in status.rollbacks if rollback.to_step < step]
    return status.model_copy(update={"rollbacks": rollbacks, "outcome": None})


def run_id(folder: RunFolder) -> str:
    return _read_record(folder).id


def keys_left_open(draft: Config, settled: Config) -> Tree:
    """Return the keys that the model, the data or the device has settled.

    Each comes with the value that the user gave for it, such as `fastest` or a parent run's name,
    or else with None. By these, the same command finds the run again without opening anything.
    """
    given = flatten(draft.given())
    return {key: given.get(key) for key in changes_between(draft, settled)}


def keys_asked_differently(folder: RunFolder, draft: Config, given: Tree) -> list[str]:
    """Return the keys in which a draft, with these given values, differs from a folder's run."""
    left_open: Tree = {}
    if folder.is_run():
        with suppress(UserError):  # only a run that goes on there has to refuse a damaged record
            left_open = _read_record(folder).left_open
    alike = [key for key, value in left_open.items() if given.get(key) == value]
    return [key for key in _changes_in(folder, draft) if key not in alike]


def changes_between(earlier: Config, config: Config) -> Changes:
    """Return the keys that differ, apart from the folder."""
    changes = differences(earlier.model_dump(mode="json"), config.model_dump(mode="json"))
    changes.pop("run.dir", None)
    return changes


def note_changes(folder: RunFolder, step: int, changes: Changes) -> None:
    """Add a line to the history of the run's config, if anything has changed."""
    if not changes:
        return
    time = datetime.now(UTC).isoformat(timespec="seconds")
    line = json.dumps({"after_step": step, "time": time, "changes": changes})
    history = folder.changes.read_text("utf-8", "replace") if folder.changes.exists() else ""
    write_atomically(folder.changes, f"{history}{line}\n")


def keep_abandoned(folder: RunFolder) -> Path:
    """Copy the records of steps that are about to be redone, and return the copies' folder."""
    candidates = (folder.path / f"abandoned-{number}" for number in count(1))
    aside = next(path for path in candidates if not path.exists())
    draft = folder.path / ".abandoned.partial"
    records = folder.metrics, folder.config, folder.status, folder.loads
    with writing(aside):
        try:
            draft.mkdir(exist_ok=True)
            for path in filter(Path.exists, records):
                shutil.copyfile(path, draft / path.name)
            publish_folder(draft, aside)
        finally:
            remove_folder(draft)
    return aside


def forget_after(folder: RunFolder, step: int | None) -> None:
    """Drop what was recorded after `step`. None drops step 0's records too."""
    truncate_loads(folder.loads, step or 0)
    for later in saved_dynamics(folder):
        if later > (step or 0):
            remove_folder(dynamics_path(folder, later))
    last_kept = -1 if step is None else step
    for later, path in (*folder.answer_files().items(), *folder.sample_files().items()):
        if later > last_kept:
            path.unlink()
    MetricsLog(folder.metrics, last_kept)  # which cuts the file there


def _changes_in(folder: RunFolder, config: Config) -> Changes:
    """Return the changes from the folder's config, or all keys if that cannot be read."""
    try:
        return changes_between(validate(migrated_settings(read_yaml(folder.config))), config)
    except UserError:
        return differences({}, config.model_dump(mode="json"))


def _remove_earlier_attempt(folder: RunFolder, keeps_status: bool) -> None:
    """Remove what a start that never reached a checkpoint has left, and that no longer holds."""
    folder.parent.unlink(missing_ok=True)
    folder.changes.unlink(missing_ok=True)
    if not keeps_status:
        folder.status.unlink(missing_ok=True)


def _is_copy(folder: RunFolder, record: _Record) -> bool:
    """Say whether the run is a copy of one that still exists, and that may itself go on."""
    if record.dir is None:
        return False
    original = RunFolder(Path(record.dir))
    if not original.is_run() or original.path.samefile(folder.path):
        return False
    return run_id(original) == record.id


def _read_record(folder: RunFolder) -> _Record:
    try:
        record = migrated_run_record(json.loads(folder.record.read_bytes()))
        return _Record(uuid.UUID(record["id"]).hex, record["dir"], dict(record["left_open"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder.record} is damaged; delete it, and the run goes on as a new one in MLflow"
        ) from error

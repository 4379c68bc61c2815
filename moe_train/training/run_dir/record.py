"""Records in a run folder what is about to run there, and loses nothing of what ran before."""

import json
import logging
import shutil
import uuid
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from moe_train.checkpoint.dynamics import dynamics_path, saved_dynamics
from moe_train.config.fields import OnResume
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, differences, flatten, read_yaml, to_yaml
from moe_train.config.validation import on_resume, validate
from moe_train.errors import UserError
from moe_train.files import publish_folder, remove_folder, write_atomically, writing
from moe_train.tracking.loads import truncate_loads
from moe_train.tracking.metrics_log import MetricsLog, has_steps_after

logger = logging.getLogger(__name__)


def record_start(
    folder: RunFolder,
    config: Config,
    step: int | None,
    facts: dict[str, str],
    deepspeed: Tree | None,
) -> None:
    """Write run.json and config.yaml for a run that starts after `step`, or with None, anew.

    The run keeps its id, and with it its MLflow run, unless its history parts from that run's.
    """
    changes = _changes(folder, config)
    anew = step is None
    steered = bool(changes) if anew else OnResume.STEERS in map(on_resume, changes)
    abandons = has_steps_after(folder.metrics, step or 0)
    kept_id = None if steered and (abandons or anew) else _own_id(folder)
    if abandons and (steered or anew):
        aside = keep_abandoned(folder)
        logger.warning("the last attempt's steps will be redone; its metrics are kept in %s", aside)
    if steered and anew:  # its rollbacks were those of another run
        folder.status.unlink(missing_ok=True)
    if changes and step is not None:
        _note_changes(folder, step, changes)
    record = {
        "id": kept_id or uuid.uuid4().hex,
        "dir": config.run.dir,
        "facts": facts,
        "deepspeed": deepspeed,
    }
    write_atomically(folder.record, json.dumps(record, indent=2) + "\n")
    write_atomically(folder.config, to_yaml(config.model_dump(mode="json")))


def _note_changes(folder: RunFolder, step: int, noted: dict[str, tuple[Any, Any]]) -> None:
    line = {"after_step": step, "time": datetime.now(UTC).isoformat(timespec="seconds")}
    earlier = folder.changes.read_text("utf-8", "replace") if folder.changes.exists() else ""
    write_atomically(folder.changes, earlier + json.dumps(line | {"changes": noted}) + "\n")


def run_id(folder: RunFolder) -> str:
    return _read_record(folder)[0]


def changed_keys(folder: RunFolder, config: Config) -> list[str]:
    return list(_changes(folder, config))


def _changes(folder: RunFolder, config: Config) -> dict[str, tuple[Any, Any]]:
    """Against the folder's config.yaml, apart from `run.dir`. All keys, if that is unreadable."""
    ours = config.model_dump(mode="json")
    try:
        # Through the schema, so that a key newer than the file counts as its default.
        stored = validate(read_yaml(folder.config)).model_dump(mode="json")
    except UserError:
        return {key: (None, value) for key, value in flatten(ours).items()}
    if stored["model"]["commit"] is None:  # it may be from before commits were recorded
        ours["model"]["commit"] = None
    if config.train.select_experts:  # a run fills these in
        ours["train"]["selected_experts"] = stored["train"]["selected_experts"]
    return {key: pair for key, pair in differences(stored, ours).items() if key != "run.dir"}


def _own_id(folder: RunFolder) -> str | None:
    """None for a new run, and for a copy of one that still exists and may itself go on."""
    if not folder.is_run():
        return None
    own, home = _read_record(folder)
    if home and (original := RunFolder(Path(home))).is_run():
        copied = not original.path.samefile(folder.path) and run_id(original) == own
        return None if copied else own
    return own


def _read_record(folder: RunFolder) -> tuple[str, str | None]:
    try:
        record = json.loads(folder.record.read_bytes())
        return uuid.UUID(record["id"]).hex, record.get("dir")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder.record} is damaged; delete it, and the run goes on as a new one in MLflow"
        ) from error


def keep_abandoned(folder: RunFolder) -> Path:
    """Copy the records of steps that are about to be redone."""
    aside = next(p for n in count(1) if not (p := folder.path / f"abandoned-{n}").exists())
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


def forget_after(folder: RunFolder, step: int | None) -> MetricsLog:
    """Drop what was recorded after `step`, and open the log there. None drops step 0's too."""
    truncate_loads(folder.loads, step or 0)
    for later in saved_dynamics(folder):
        if later > (step or 0):
            remove_folder(dynamics_path(folder, later))
    return MetricsLog(folder.metrics, -1 if step is None else step)

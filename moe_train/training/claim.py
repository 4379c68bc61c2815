"""Takes a run folder for one run, and records in it what is running."""

import json
import socket
import uuid
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from moe_train.checkpoint.catalog import saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.tree import Tree, merge, nest, to_yaml
from moe_train.errors import UserError
from moe_train.files import write_atomically

RUNS = Path("runs")


def claim_folder(config: Config, name: str, steps: int, held: ExitStack) -> RunFolder:
    """Lock `run.dir` until `held` closes.

    Without one, take the first of runs/NAME, runs/NAME-2, ... that is new, or that holds an
    unfinished run of this very config.
    """
    if config.run.dir is None:
        names = (name if number == 1 else f"{name}-{number}" for number in count(1))
        folders = (RunFolder(RUNS.absolute() / candidate) for candidate in names)
        return next(f for f in folders if _is_free_for(f, config, steps) and _lock(f, held))

    folder = RunFolder(Path(config.run.dir).expanduser().absolute())
    used = folder.is_run() or saved_steps(folder)
    if not used and (folder.config.exists() or folder.metrics.exists()):
        raise UserError(
            f"run.dir {folder.path} is not a run folder, and training would overwrite its "
            "config.yaml or metrics.jsonl; choose another"
        )
    if used and config.run.resume == "never":
        raise UserError(f"run.dir {folder.path} holds a run, and run.resume is never")
    if not _lock(folder, held):
        raise UserError(f"run.dir {folder.path} is in use by another run; choose another")
    return folder


def check_shared(folder: RunFolder) -> None:
    """Every rank writes its own part of a checkpoint there."""
    if not folder.path.is_dir():
        raise UserError(
            f"{socket.gethostname()} cannot see run.dir {folder.path}; "
            "put it on a file system that all nodes share"
        )


def record_start(
    folder: RunFolder, config: Config, facts: dict[str, str], deepspeed: Tree | None, resumed: bool
) -> None:
    """Write run.json and config.yaml. A run keeps its id, and so its MLflow run, on a restart."""
    same_run = folder.is_run() and (resumed or _has_config(folder, config))
    record = {
        "id": _read_id(folder) if same_run else uuid.uuid4().hex,
        "facts": facts,
        "deepspeed": deepspeed,
    }
    write_atomically(folder.record, json.dumps(record, indent=2) + "\n")
    write_atomically(folder.config, to_yaml(config.model_dump(mode="json")))


def _read_id(folder: RunFolder) -> str:
    try:
        return uuid.UUID(json.loads(folder.record.read_bytes())["id"]).hex
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder.record} is damaged; delete it, and the run goes on as a new one in MLflow"
        ) from error


def _is_free_for(folder: RunFolder, config: Config, steps: int) -> bool:
    if not folder.path.exists():
        return True
    unfinished = max(saved_steps(folder), default=0) < steps
    return config.run.resume == "auto" and unfinished and _has_config(folder, config)


def _has_config(folder: RunFolder, config: Config) -> bool:
    """Apart from `run.dir`."""
    try:
        stored: Any = yaml.safe_load(folder.config.read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    ours = config.model_dump(mode="json")
    return isinstance(stored, dict) and merge(stored, nest("run.dir", config.run.dir)) == ours


def _lock(folder: RunFolder, held: ExitStack) -> bool:
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(folder.path / ".lock", timeout=0))
    except Timeout:
        return False
    except OSError as error:
        raise UserError(f"cannot use run.dir {folder.path}: {error.strerror}") from error
    return True

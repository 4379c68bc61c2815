"""The trackers that a run can be sent to. A new one is a `Mirror`, a `log` key and a line here."""

import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import LogConfig
from moe_train.extras import require_extra
from moe_train.tracking import mlflow_destination
from moe_train.tracking.passwords import masked_uri


class Tracker(NamedTuple):
    name: str  # of its key in `log`, its package and any extra, and its log in the run folder
    title: str
    mirror: str  # `module:Class`, which only a feeder imports
    # Settles where the run goes, and returns the variables that tell a feeder so.
    prepare: Callable[[RunFolder, LogConfig], dict[str, str]] = lambda folder, log: {}
    # Returns the address or the command that opens its dashboard, if that needs no asking.
    how_to_open: Callable[[RunFolder], str | None] = lambda folder: None


def chosen_trackers(log: LogConfig) -> list[Tracker]:
    return [tracker for tracker in TRACKERS.values() if getattr(log, tracker.name)]


def check_trackers(log: LogConfig) -> None:
    """Refuse an optional tracker that is not installed."""
    for tracker in chosen_trackers(log):
        if tracker is not MLFLOW:
            require_extra(tracker.name, needed_by=f"log.{tracker.name}")


def program(name: str) -> str:
    """Return how the user's shell finds a command of this environment, activated or not."""
    path = Path(sys.executable).with_name(name)
    if not path.exists() or shutil.which(name) == str(path):
        return name
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _prepare_mlflow(folder: RunFolder, log: LogConfig) -> dict[str, str]:
    mlflow_destination.settle_destination(folder, log.experiment)
    return mlflow_destination.child_environment()


def _how_to_open_mlflow(folder: RunFolder) -> str:
    uri = masked_uri(mlflow_destination.tracking_uri(folder))
    if uri.startswith(("http://", "https://", "databricks")):
        return uri
    return shlex.join([program("mlflow"), "ui", "--backend-store-uri", uri])


def _how_to_open_tensorboard(folder: RunFolder) -> str:
    events = folder.sweep.parent if folder.sweep.exists() else folder.tensorboard
    return shlex.join([program("tensorboard"), "--logdir", str(events)])


def _prepare_wandb(folder: RunFolder, log: LogConfig) -> dict[str, str]:
    if log.experiment == mlflow_destination.DEFAULT_EXPERIMENT:
        return {}
    # W&B refuses these characters, and MLflow on Databricks needs slashes.
    return {"WANDB_PROJECT": re.sub(r"[/\\#?%:]", "_", log.experiment)}


MLFLOW = Tracker(
    "mlflow",
    "MLflow",
    "moe_train.tracking.mlflow_mirror:MlflowMirror",
    prepare=_prepare_mlflow,
    how_to_open=_how_to_open_mlflow,
)
_TENSORBOARD = Tracker(
    "tensorboard",
    "TensorBoard",
    "moe_train.tracking.tensorboard_mirror:TensorBoardMirror",
    how_to_open=_how_to_open_tensorboard,
)
_WANDB = Tracker("wandb", "W&B", "moe_train.tracking.wandb_mirror:WandbMirror", _prepare_wandb)
TRACKERS = {tracker.name: tracker for tracker in (MLFLOW, _TENSORBOARD, _WANDB)}

"""`moe_train.runs`: what the runs in a folder have come to, and how they differ."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.analysis.report.comparison import comparable_settings, varied_keys
from moe_train.analysis.report.history import History, read_history
from moe_train.arguments import PathName, type_checked
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import user_path

logger = logging.getLogger(__name__)


class ListedRun(NamedTuple):
    dir: Path
    state: str  # finished, stopped or failed, or else unfinished: running, or killed
    step: int  # the last that was logged
    steps: int | None
    train_loss: float  # the last of each, or NaN
    val_loss: float
    settings: dict[str, Any]  # those in which the listed runs differ


@type_checked
def runs(folder: PathName = "runs") -> list[ListedRun]:
    """List the runs in a folder and in its subfolders, as `moe-train runs` does."""
    root = user_path(folder)
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; give the one that has your runs")
    histories: list[History] = []
    for path in _run_folders(root):
        try:
            histories.append(read_history(path))
        except UserError as error:
            logger.warning("leaving out %s: %s", path, error)
    all_settings = [
        comparable_settings(run) | {"run.seed": run.config.run.seed} for run in histories
    ]
    varied = varied_keys(all_settings)
    return [
        ListedRun(
            dir=run.folder.path,
            state=(run.status and run.status.outcome) or "unfinished",
            step=run.step,
            steps=run.status.steps if run.status else None,
            train_loss=run.last("train/loss"),
            val_loss=run.last("val/loss"),
            settings={key: settings.get(key) for key in varied},
        )
        for run, settings in zip(histories, all_settings, strict=True)
    ]


def _run_folders(root: Path) -> Iterator[Path]:
    """Yield each run once, under its real name if that lies here too."""
    seen = set[Path]()
    for name, subfolders, _ in os.walk(root, followlinks=True):
        path = Path(name)
        if path.resolve() in seen:
            subfolders.clear()
            continue
        seen.add(path.resolve())
        searched = set(subfolders) - {"mlartifacts"}  # where MLflow has copies of runs' files
        subfolders[:] = sorted(searched, key=lambda child: ((path / child).is_symlink(), child))
        if RunFolder(path).is_run():
            yield path

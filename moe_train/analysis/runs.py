"""`moe_train.runs`: what the runs in a folder have come to, and how they differ."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from moe_train.analysis.report.comparison import settings_of
from moe_train.analysis.report.history import History, read_history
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


def runs(folder: str | os.PathLike[str] = "runs") -> list[ListedRun]:
    """List the runs in a folder and in its subfolders, as `moe-train runs` does."""
    if not (root := user_path(folder)).is_dir():
        raise UserError(f"{root} is not a folder; give the one that has your runs")
    found: list[History] = []
    seen = set[Path]()
    for path, inside, _ in os.walk(root, followlinks=True):
        # MLflow has copies of runs' files. A link, which may lead to a folder here, comes last.
        names = set(inside) - {"mlartifacts"}
        inside[:] = sorted(names, key=lambda name: (Path(path, name).is_symlink(), name))
        if (real := Path(path).resolve()) in seen:
            inside.clear()
            continue
        seen.add(real)
        if RunFolder(Path(path)).is_run():
            try:
                found.append(read_history(Path(path)))
            except UserError as error:
                logger.warning("leaving out %s: %s", path, error)
    settings, varied = settings_of(found)
    if len({run.config.run.seed for run in found}) > 1:
        varied.append("run.seed")
    return [
        ListedRun(
            dir=run.folder.path,
            state=(run.status and run.status.outcome) or "unfinished",
            step=run.step,
            steps=run.status.steps if run.status else None,
            train_loss=run.last("train/loss"),
            val_loss=run.last("val/loss"),
            settings={key: (own | {"run.seed": run.config.run.seed}).get(key) for key in varied},
        )
        for run, own in zip(found, settings, strict=True)
    ]

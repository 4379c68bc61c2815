"""Tells what moe-train wrote from the data around it, for a run folder inside a corpus."""

import re
from pathlib import Path

from moe_train.config.run_folder import SWEEP_FILE, RunFolder
from moe_train.data.cache import stores_root
from moe_train.data.given_rows import rows_root

_BESIDE_A_RUN = re.compile(r"mlflow\.db(-journal|-wal|-shm)?|mlartifacts")
_OF_A_RUN = re.compile(
    r"config\.yaml|(run|status|fork|mlflow|trace-rank\d+)\.json|(metrics|config-history)\.jsonl"
    r"|loads\.(bin|png)|report(-without-text)?\.html|(mlflow|tensorboard|wandb|console)\.log"
    r"|checkpoints|dynamics|tensorboard|wandb|abandoned-\d+"
)
_OF_A_SWEEP = (SWEEP_FILE, "optuna.log", "report.html")


def is_output(path: Path) -> bool:
    folder = RunFolder(path.parent)
    if _OF_A_RUN.fullmatch(path.name) and folder.is_run() and folder.config.is_file():
        return True
    if path.name == "original" and folder.is_run() and (path / "index.json").is_file():
        return True
    if RunFolder(path.parent.parent).has_answers_in(path):
        return True
    if path.name in _OF_A_SWEEP and _is_sweep(path.parent):
        return True
    if path.name in ("tokens", "rows"):
        return path.resolve() in (stores_root().resolve(), rows_root().resolve())
    return bool(_BESIDE_A_RUN.fullmatch(path.name))


def _is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_FILE).is_file() and (folder / ".lock").is_file()

"""Keeps the code inside a run, a checkpoint, a sweep or an export from running unasked.

Such a folder may come from anyone. It is known by what it holds, so the rule is the same for every
command, for the processes that a command starts, and under transformers' `from_pretrained`.
"""

import json
import os
from pathlib import Path

from moe_train.errors import UserError

TRUST = "MOE_TRAIN_TRUST_REMOTE_CODE"
HOW_TO_TRUST = (
    f"If you trust it, give `train` model.trust_remote_code=true; for other commands, set {TRUST}=1"
)


def trusts_code() -> bool:
    return os.environ.get(TRUST) == "1"


def require_trust(code: Path, trusted: bool) -> None:
    """Refuse a file or folder of code that lies in a stored folder, unless the user trusts it."""
    if not (trusted or trusts_code()) and (folder := stored_folder_around(code)):
        raise UserError(f"{code} is code that came with {folder}, so it is not run. {HOW_TO_TRUST}")


def stored_folder_around(path: Path) -> Path | None:
    """Return the run, checkpoint, sweep or export that a path lies in, links followed or not."""
    for spelling in (path.absolute(), path.resolve()):
        for folder in (spelling, *spelling.parents):
            if _is_run(folder) or _is_sweep(folder) or _is_checkpoint(folder) or _is_export(folder):
                return folder
    return None


def _is_run(folder: Path) -> bool:
    has_record = (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
    return has_record or any(map(_is_checkpoint, folder.glob("checkpoints/step-*")))


def _is_sweep(folder: Path) -> bool:
    return (folder / "sweep.json").is_file() and any(map(_is_run, folder.iterdir()))


def _is_checkpoint(folder: Path) -> bool:
    return _has_json_with(folder / "manifest.json", '"optimizer_counters":')


def _is_export(folder: Path) -> bool:
    """Return whether it holds a model of our class, the only one whose config names modules."""
    return _has_json_with(folder / "config.json", '"model_type": "moe_train"')


def _has_json_with(path: Path, text: str) -> bool:
    """Return whether a JSON file has that text, however the file spaces or escapes it."""
    try:
        return text in json.dumps(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return False  # no command could open it either

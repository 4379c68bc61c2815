"""Finds the checkpoint that a run continues from, and checks that it may."""

import logging
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from moe_train.checkpoint.catalog import newest_intact, saved_steps
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.fields import OnResume
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.tree import differences
from moe_train.config.validation import on_resume
from moe_train.data.corpus import Corpus
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.tracking.status import Status
from moe_train.training.callbacks.evaluation import reason_to_stop
from moe_train.training.precision import settle_precision
from moe_train.training.run_dir.claim import RUNS
from moe_train.training.run_dir.record import changed_keys

logger = logging.getLogger(__name__)


def find_checkpoint(folder: RunFolder, ranks: Ranks) -> Checkpoint | None:
    return newest_intact(folder, partial(open_checked, ranks))


def open_checked(ranks: Ranks, path: Path) -> Checkpoint:
    ranks.on_each(lambda: Checkpoint(path).check(ranks.rank, ranks.size))
    return Checkpoint(path)


def adopt_earlier_defaults(config: Config, name: str, device: torch.device) -> None:
    """Change the config to that of an unfinished run which an earlier release began from it.

    With a `run.dir`, the checkpoint there has settled these keys already.
    """
    if config.run.dir or config.run.resume == "never" or not config.model.pretrained:
        return
    today, earlier = (config.model_copy(deep=True) for _ in range(2))
    _derive_as_released(earlier)
    for own in (today, earlier):
        settle_precision(own, device)
    is_unfinished = any(map(saved_steps, _unfinished_folders(earlier, name)))
    if is_unfinished and not _unfinished_folders(today, name):
        _derive_as_released(config)


def _derive_as_released(config: Config) -> None:
    config.model.derive("dtype", None)
    config.train.derive("unfreeze", [])


def _unfinished_folders(config: Config, name: str) -> list[RunFolder]:
    """Those of this very config, among runs/NAME, runs/NAME-2, ..."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    folders = takewhile(lambda f: f.path.exists(), (RunFolder(RUNS / n) for n in names))
    return [f for f in folders if not changed_keys(f, config) and _is_unfinished(f)]


def checkpoint_to_resume(config: Config, name: str) -> Checkpoint | None:
    """The one which this config would continue, if it names the same data.

    The data and the model are prepared before any folder is claimed, and must be as that run had
    them.
    """
    if config.run.resume == "never":
        return None
    if config.run.dir:
        folders = [RunFolder(user_path(config.run.dir))]
    else:
        folders = _unfinished_folders(config, name)
    checkpoint = newest_intact(folders[0], Checkpoint) if folders else None
    if checkpoint and _data_anywhere(checkpoint.config()) == _data_anywhere(config):
        return checkpoint
    return None


def _data_anywhere(config: Config) -> dict[str, Any]:
    """The `data` section without the folders of its files, which may have moved."""
    data = config.data.model_dump(mode="json")
    for source in [*data["train"].values(), *(data["val"] or {}).values()]:
        source["path"] = [Path(location).name for location in source["path"]]
    return data | {key: Path(data[key] or "").name for key in ("tokenizer", "chat_template")}


def _is_unfinished(folder: RunFolder) -> bool:
    status = Status.of(folder)
    return not status or status.outcome != "finished"


def check_resumable(checkpoint: Checkpoint, config: Config, corpus: Corpus, steps: int) -> None:
    """Refuse another model or other data. Say which other settings have changed."""
    changed = _changes(checkpoint.config(), config)
    changed.pop("run.dir", None)
    changes = {key: f"{key} ({then} -> {now})" for key, (then, now) in changed.items()}
    other_tokens = corpus.fingerprint() != checkpoint.manifest.state["corpus"]
    refused = [
        change
        for key, change in changes.items()
        if on_resume(key) is OnResume.FIXED or (other_tokens and key.startswith("data."))
    ]
    if other_tokens and not any(key.startswith("data.") for key in changes):
        refused.append("the text in data.train or data.val")
    if refused:
        raise UserError(
            f"cannot resume from {checkpoint.folder}, since these differ: {', '.join(refused)}. "
            "Restore them, or choose another run.dir"
        )
    if steps < checkpoint.manifest.step:
        raise UserError(
            f"{checkpoint.folder} is already past the budget of {steps} steps; "
            "raise train.steps, or choose another run.dir"
        )
    if changes:
        logger.info("resuming with changed settings: %s", ", ".join(changes.values()))


def _changes(*configs: Config) -> dict[str, tuple[Any, Any]]:
    """Sources that were replaced count as one change, and show as their paths."""
    then, now = (config.model_dump(mode="json") for config in configs)
    for key in ("train", "val"):
        if set(then["data"][key] or ()) != set(now["data"][key] or ()):
            for data in (then["data"], now["data"]):
                data[key] = data[key] and [
                    f"{name}: {' '.join(own['path'])}" for name, own in data[key].items()
                ]
    return differences(then, now)


def why_finished(checkpoint: Checkpoint, config: Config, steps: int) -> str | None:
    """None if the run has steps left to take."""
    if checkpoint.manifest.step == steps:
        return f"all {steps:,} steps are done"
    return reason_to_stop(checkpoint.manifest.state["callbacks"]["evaluation"], config)

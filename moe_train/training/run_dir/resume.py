"""Finds the checkpoint that a run continues from, and checks that it may."""

import logging
import math
import operator
from functools import partial
from pathlib import Path
from typing import Any

from moe_train.checkpoint.catalog import newest_intact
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
from moe_train.optim.schedules import learning_rate
from moe_train.training.callbacks.evaluation import reason_to_stop
from moe_train.training.run_dir.claim import unfinished_folders

logger = logging.getLogger(__name__)


def find_checkpoint(folder: RunFolder, ranks: Ranks) -> Checkpoint | None:
    return newest_intact(folder, partial(open_checked, ranks))


def open_checked(ranks: Ranks, path: Path) -> Checkpoint:
    ranks.on_each(lambda: Checkpoint(path).check(ranks.rank, ranks.size))
    return Checkpoint(path)


def checkpoint_to_resume(config: Config, name: str) -> Checkpoint | None:
    """The one which this config would continue.

    The data and the model are prepared before any folder is claimed, and must be as that run had
    them.
    """
    if config.run.resume == "never":
        return None
    if config.run.dir:
        folders = [RunFolder(user_path(config.run.dir))]
    else:
        folders = unfinished_folders(config, name)
    return newest_intact(folders[0], Checkpoint) if folders else None


def names_same_data(then: Config, now: Config) -> bool:
    return _data_anywhere(then) == _data_anywhere(now)


def _data_anywhere(config: Config) -> dict[str, Any]:
    """The `data` section without the folders of its files, which may have moved."""
    data = config.data.model_dump(mode="json", exclude={"truncate"})
    for source in [*data["train"].values(), *(data["val"] or {}).values()]:
        source["path"] = [Path(location).name for location in source["path"]]
    return data | {key: Path(data[key] or "").name for key in ("tokenizer", "chat_template")}


def check_resumable(checkpoint: Checkpoint, config: Config, corpus: Corpus, steps: int) -> None:
    """Refuse another model or other data. Say which other settings have changed."""
    then, step = checkpoint.config(), checkpoint.manifest.step
    changed = _changes(then, config)
    waiting = [name for name, source in config.data.train.items() if source.weight == 0]
    added = [name for name in waiting if name not in then.data.train]
    for key in ("run.dir", "run.name", "run.fork_from"):
        changed.pop(key, None)
    changes = {key: f"{key} ({before} -> {now})" for key, (before, now) in changed.items()}
    other_tokens = not _has_same_training_tokens(checkpoint, corpus, added)
    refused = [
        change
        for key, change in changes.items()
        if on_resume(key) is OnResume.FIXED or (other_tokens and key.startswith("data."))
    ]
    if other_tokens and not any(key.startswith("data.") for key in changes):
        refused.append("the text in data.train or data.val")
    weights = ([source.weight for source in own.data.train.values()] for own in (then, config))
    if added and next(weights) != next(weights)[: -len(added)]:
        refused.append("the weights in data.train")
    past = ([stage for stage in own.stages if stage.step <= step] for own in (then, config))
    if operator.ne(*past):
        refused.append(f"the stages up to step {step}")
    if refused:
        raise UserError(
            f"cannot go on from {checkpoint.folder}, since these differ: {', '.join(refused)}. "
            f"Restore them, or choose another run.dir. To change the batch size, sequence length "
            f"or data mix from here on, give stages=[{{step: {step + 1}, ...}}], with "
            "run.fork_from to leave this run as it is"
        )
    if steps < step:
        raise UserError(
            f"{checkpoint.folder} is already past the budget of {steps} steps; raise train.steps, "
            "or branch from an earlier checkpoint with run.fork_from"
        )
    if changes:
        logger.info("resuming with changed settings: %s", ", ".join(changes.values()))


def _has_same_training_tokens(checkpoint: Checkpoint, corpus: Corpus, added: list[str]) -> bool:
    """Sources that wait for a stage may follow. An earlier release kept one hash, of all parts."""
    state = checkpoint.manifest.state
    if state["sources"] is None:
        return bool(corpus.fingerprint() == state["corpus"])
    kept = list(corpus.train.values())[: len(corpus.train) - len(added)]
    return bool([store.info.sha256 for store in kept] == state["sources"])


def warn_of_the_learning_rate(
    checkpoint: Checkpoint, config: Config, steps: int, then: int
) -> None:
    """If the next step's is not what it was to be, when the run was to take `then` steps."""
    step = checkpoint.manifest.step + 1
    before = learning_rate(checkpoint.config().optim, min(step, then), then)
    if not math.isclose(now := learning_rate(config.optim, step, steps), before, rel_tol=0.01):
        logger.log(
            logging.WARNING if now > before else logging.INFO,
            "the learning rate %s from %.3g to %.3g at step %d, on the schedule for %d steps",
            *("rises" if now > before else "falls", before, now, step, steps),
        )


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

"""Pins the paths in a config, so that they lead to the same place at any time, from any folder."""

import os
from operator import attrgetter
from pathlib import Path

from moe_train.analysis.tasks import is_task_file
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.data import DataConfig
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.config.start import Start
from moe_train.data.listing import pin_validation_splits
from moe_train.data.locations import anchored_location
from moe_train.data.tokenizer import BUILT_IN
from moe_train.errors import UserError
from moe_train.files import anchored, user_path
from moe_train.loading.architecture import is_model_type
from moe_train.training.run_dir.fork import forked_from

# What a run may have started from. A resume needs none of them to exist any more.
_STARTING_POINTS = (
    "run.init_from",
    "model.pretrained",
    "model.architecture",
    "model.connections.encoder",
    "objective.teacher",
    "data.tokenizer",
)


def pin_paths(config: Config, start: Start, checkpoint: Checkpoint | None) -> None:
    """Make the config's paths absolute, and replace a parent run's name by one checkpoint.

    Args:
        checkpoint: the one that `start` has led to.
    """
    anchor_config(config)
    if checkpoint is None:
        return
    if start.continues:
        _keep_starting_points(config, checkpoint.config())
    if start.kind == "init":
        config.run.init_from = _pinned(start.path, checkpoint)
    elif start.kind == "fork":
        config.run.fork_from = _pinned(start.path, checkpoint)
    elif config.run.fork_from:
        config.run.fork_from = _same_parent(config.run.fork_from, start.path, checkpoint)


def anchor_config(config: Config) -> None:
    """Make the config's local paths absolute. A hub id stays as it is."""
    _anchor_data(config.data)
    run = config.run
    for key in ("dir", "init_from", "fork_from"):
        if path := getattr(run, key):
            setattr(run, key, str(user_path(path).absolute()))
    if config.model.pretrained:
        config.model.pretrained = anchored(config.model.pretrained)
    if config.model.architecture and not is_model_type(config.model.architecture):
        config.model.architecture = anchored(config.model.architecture)
    if config.objective.teacher:
        config.objective.teacher = anchored(config.objective.teacher)
    if config.model.connections.encoder_in_use:
        config.model.connections.encoder = anchored(config.model.connections.encoder)
    tasks = config.eval.tasks
    config.eval.tasks = [anchored(task) if is_task_file(task) else task for task in tasks]


def _anchor_data(data: DataConfig) -> None:
    pin_validation_splits(data)
    for source in [*data.train.values(), *(data.val or {}).values()]:
        source.path = [anchored_location(location) for location in source.path]
    if data.tokenizer not in BUILT_IN:
        data.tokenizer = anchored(data.tokenizer)
    if data.chat_template:
        data.chat_template = anchored(data.chat_template)


def _pinned(named: Path, checkpoint: Checkpoint) -> str:
    """Return the checkpoint's path, with any link to its run resolved, since a link can move."""
    return str(named.resolve() / checkpoint.folder.relative_to(named))


def _keep_starting_points(config: Config, earlier: Config) -> None:
    """Take the earlier config's spelling of each starting point that this one also names."""
    for key in _STARTING_POINTS:
        given = attrgetter(key)(config)
        stored = attrgetter(key)(earlier)
        if given and stored and _names(given, stored):
            section, _, name = key.rpartition(".")
            setattr(attrgetter(section)(config), name, stored)


def _same_parent(given: str, run: Path, checkpoint: Checkpoint) -> str:
    """Return the checkpoint that the run was forked from, and refuse a name for another."""
    parent = forked_from(RunFolder(run), checkpoint)
    if parent is None or not _names(given, parent):
        raise UserError(
            f"run.dir {run} holds a run that is no fork of {given}; give this fork its own"
        )
    return parent


def _names(given: str, stored: str) -> bool:
    """Say whether a path is the stored one, or the run around it. Neither has to exist."""
    place = Path(os.path.realpath(user_path(given)))
    stored_path = Path(stored)
    if stored_path.parent.name == "checkpoints" and place == stored_path.parents[1].resolve():
        return True
    return place == stored_path.resolve()

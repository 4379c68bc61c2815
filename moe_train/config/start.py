"""Decides how a run starts: anew, as a resume, as a fork, or from another run's weights."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from moe_train.config.run_folder import RunFolder
from moe_train.config.tree import Tree
from moe_train.files import user_path


class Start(NamedTuple):
    """How a run starts.

    - `new`: from its seed, or from `model.pretrained`.
    - `init`: from the weights of another run, at step 0.
    - `fork`: from the whole state of another run, at that one's step.
    - `resume`: from a checkpoint of its own, whatever it once started from.
    """

    kind: Literal["new", "init", "fork", "resume"]
    path: Path = Path()  # the run folder or checkpoint that it starts from, unless it is new
    own_checkpoints: tuple[Path, ...] = ()  # that `run.dir` held when this was decided

    @property
    def continues(self) -> bool:
        """Whether the run takes over a checkpoint's step, optimizer state and place in the data."""
        return self.kind in ("fork", "resume")


def decide_start(given: Tree) -> Start:
    """Return how the run starts for which the user has given these dotted keys."""
    run_dir = _path(given, "run.dir")
    if run_dir and (checkpoints := RunFolder(run_dir).checkpoint_folders()):
        return Start("resume", run_dir, tuple(checkpoints))
    if parent := _path(given, "run.fork_from"):
        return Start("fork", parent)
    if parent := _path(given, "run.init_from"):
        return Start("init", parent)
    return Start("new")


def _path(given: Tree, key: str) -> Path | None:
    """Return None also for a value that is no path, which validation goes on to refuse."""
    value = given.get(key)
    return user_path(value).absolute() if value and isinstance(value, str | os.PathLike) else None

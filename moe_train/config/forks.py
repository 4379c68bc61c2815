"""The checkpoint that `run.fork_from` names, and the settings that it passes on."""

from moe_train.config.run_folder import RunFolder
from moe_train.config.stored import checkpoint_settings, run_settings
from moe_train.config.tree import Tree
from moe_train.files import user_path


def parent_settings(fork_from: str, run_dir: str | None) -> Tree:
    """Without those that make it that run. Of a run folder, they are its newest readable one's.

    Once the fork has begun they are its own, since its parent may have changed or gone.
    """
    if run_dir and (fork := RunFolder(user_path(run_dir))).parent.exists():
        return run_settings(fork)
    rule = "run.fork_from must be a run folder that has a checkpoint, or a checkpoint"
    settings = checkpoint_settings(RunFolder(user_path(fork_from)), rule)
    settings["run"] |= {"dir": None, "name": None, "resume": "auto"}
    return settings

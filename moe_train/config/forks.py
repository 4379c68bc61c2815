"""The checkpoint that `run.fork_from` names, and the settings that it passes on."""

import json
from pathlib import Path

from moe_train.config.run_folder import RunFolder
from moe_train.config.stored import stored_settings
from moe_train.config.tree import Tree, read_yaml
from moe_train.errors import UserError
from moe_train.files import user_path


def parent_settings(fork_from: str, run_dir: str | None) -> Tree:
    """Without those that make it that run. Of a run folder, they are its newest checkpoint's.

    Once the fork has begun they are its own, since its parent may have changed or gone.
    """
    if run_dir and (own := RunFolder(user_path(run_dir))).parent.exists():
        return stored_settings(read_yaml(own.config))
    path = user_path(fork_from)
    manifests = sorted(RunFolder(path).checkpoints.glob("step-*/manifest.json"), key=_order)
    try:
        settings: Tree = json.loads([path / "manifest.json", *manifests][-1].read_bytes())["config"]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"run.fork_from must be a run folder that has a checkpoint, or a checkpoint: {error}"
        ) from error
    settings["run"] |= {"dir": None, "name": None, "resume": "auto"}
    return stored_settings(settings)


def _order(manifest: Path) -> tuple[int, str]:
    return len(manifest.parent.name), manifest.parent.name

"""The checkpoint that `run.fork_from` names, and the settings that it passes on."""

from moe_train.config.run_folder import RunFolder
from moe_train.config.stored import stored_settings
from moe_train.config.tree import Tree, read_yaml
from moe_train.errors import UserError
from moe_train.files import read_sealed_json, user_path


def parent_settings(fork_from: str, run_dir: str | None) -> Tree:
    """Without those that make it that run. Of a run folder, they are its newest readable one's.

    Once the fork has begun they are its own, since its parent may have changed or gone.
    """
    if run_dir and (own := RunFolder(user_path(run_dir))).parent.exists():
        return stored_settings(read_yaml(own.config))
    faults = []
    for manifest in RunFolder(user_path(fork_from)).manifests():
        try:
            settings: Tree = read_sealed_json(manifest)["config"]
        except (OSError, ValueError, KeyError) as error:
            faults.append(f"cannot read {manifest} ({error})")
        else:
            settings["run"] |= {"dir": None, "name": None, "resume": "auto"}
            return stored_settings(settings)
    raise UserError(
        f"run.fork_from must be a run folder that has a checkpoint, or a checkpoint: {faults[0]}"
    )

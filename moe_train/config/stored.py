"""What a new process may take from the settings that a run stored."""

from moe_train.config.migration import migrated_settings
from moe_train.config.run_folder import RunFolder
from moe_train.config.tree import Tree, read_yaml, without
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.files import read_sealed_json
from moe_train.trust import trusts_code

# A config.yaml that lacks one has been cut short.
_IN_EVERY_RELEASE = ("model", "data", "optim", "train", "eval", "checkpoint", "log", "run")


def stored_settings(tree: Tree) -> Tree:
    """Return a stored config without its trust, unless the user's environment renews that."""
    untrusted = without(tree, () if trusts_code() else ("model.trust_remote_code",))
    return migrated_settings(untrusted)


def run_settings(run: RunFolder) -> Tree:
    """Return the settings of a run's config.yaml or, if that has gone, of its newest checkpoint."""
    if not run.config.exists():
        return checkpoint_settings(run, f"{run.config} is missing, and no checkpoint replaces it")
    try:
        settings = stored_settings(read_yaml(run.config))
        validate(settings)
        if missing := [section for section in _IN_EVERY_RELEASE if section not in settings]:
            raise UserError(f"it lacks the section {missing[0]}")
    except UserError as error:
        raise UserError(
            f"cannot use {run.config}: {error}. Mend it, or delete it to take the settings of the "
            "newest checkpoint"
        ) from error
    return settings


def checkpoint_settings(run: RunFolder, otherwise: str) -> Tree:
    """Return the settings of a checkpoint, or of a run's newest one whose manifest is intact.

    Args:
        otherwise: how the error begins if there is none.
    """
    faults = []
    for manifest in run.manifests():
        try:
            return stored_settings(read_sealed_json(manifest)["config"])
        except (OSError, ValueError, KeyError) as error:
            faults.append(f"cannot read {manifest} ({error})")
    raise UserError(f"{otherwise}: {faults[0]}")

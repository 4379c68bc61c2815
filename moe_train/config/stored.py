"""What a new process may take from the settings that a run stored."""

from pathlib import Path
from typing import NamedTuple

from moe_train.config.migration import migrated_settings
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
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
        try:
            return newest_config(run.path).config.model_dump(mode="json")
        except UserError as error:
            raise UserError(
                f"{run.config} is missing, and no checkpoint replaces it: {error}"
            ) from error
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


class StoredConfig(NamedTuple):
    """The config that a checkpoint was trained with, and the checkpoint's step."""

    config: Config
    step: int


def newest_config(path: Path) -> StoredConfig:
    """Return the config of a checkpoint, or of a run's newest one whose manifest is intact."""
    faults = []
    for manifest in RunFolder(path).manifests():
        try:
            content = read_sealed_json(manifest)
            return StoredConfig(validate(stored_settings(content["config"])), content["step"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError, UserError) as error:
            faults.append(f"cannot read {manifest} ({error})")
    raise UserError(faults[0])

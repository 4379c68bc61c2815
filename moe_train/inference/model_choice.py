"""Tells a run from a transformers folder or a hub id."""

import os
import re

from moe_train.checkpoint.catalog import saved_steps
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import user_path
from moe_train.inference.opened_model import OpenedModel
from moe_train.inference.trained_run import Trained
from moe_train.inference.transformers_model import TransformersModel

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_model(model: str | os.PathLike[str], revision: str | None = None) -> OpenedModel:
    """A run, a checkpoint, a transformers folder or a hub id. A path that exists comes first."""
    path = user_path(model)
    if isinstance(model, str) and _HUB_ID.fullmatch(model) and not path.exists():
        return TransformersModel(model, revision)
    if not path.is_dir():
        raise UserError(
            f"{path} is not a folder; give a run, one of its checkpoints, a transformers folder, "
            "or a hub id as OWNER/NAME"
        )
    if revision:
        raise UserError(f"--revision is for a hub id, and {path} is a folder")
    if not saved_steps(RunFolder(path)):
        if (path / "config.json").is_file():
            return TransformersModel(str(path), None)
        if (path / "adapter_config.json").is_file():
            raise UserError(f"{path} holds only an adapter; give its run, or a merged export")
    return Trained(path)

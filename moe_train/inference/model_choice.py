"""Tells a run from a transformers folder or a hub id."""

import os

from moe_train.inference.opened_model import OpenedModel
from moe_train.inference.trained_run import Trained
from moe_train.inference.transformers_model import TransformersModel
from moe_train.loading.saved_model import SavedRun, open_saved


def open_model(model: str | os.PathLike[str], revision: str | None = None) -> OpenedModel:
    """A run, a checkpoint, a transformers folder or a hub id."""
    saved = open_saved(model, revision)
    return Trained(saved) if isinstance(saved, SavedRun) else TransformersModel(saved)

"""Checks before training that the disk has room for what the run will save."""

import logging
import math
import shutil
import tempfile
from collections.abc import Container
from pathlib import Path

from transformers import PreTrainedModel

from moe_train.config.seams import OPTIMIZERS
from moe_train.errors import UserError
from moe_train.files import link, writing
from moe_train.models.architectures import frozen_source
from moe_train.models.initial_weights import plain_name
from moe_train.optim.trial import values_per_weight
from moe_train.training.plan import RunPlan

logger = logging.getLogger(__name__)

_SAVED_ITEM_BYTES = 4


def check_room(
    plan: RunPlan, model: PreTrainedModel, unchanged: Container[str], to_copy: int
) -> None:
    """Refuse a run whose first checkpoint cannot fit, and warn if its later ones cannot.

    Args:
        model: still empty and whole.
        unchanged: the weights that checkpoints take from the pretrained model's files.
        to_copy: the bytes of those files that the run has yet to copy.
    """
    folder = plan.folder.path
    disk = shutil.disk_usage(folder)
    if not disk.total:  # as a mounted bucket may say
        return
    each = _trained_bytes(plan, model)
    frozen = _frozen_bytes(model, unchanged)
    if _has_links(folder):
        once = to_copy + (0 if plan.continued_checkpoint else frozen)
    else:
        once = to_copy
        each += to_copy + frozen
    has = f"the disk of {folder} has {_gigabytes(disk.free)} free"
    if once + each > disk.free:
        copy = f", of which {_gigabytes(to_copy)} is its copy of the base model" if to_copy else ""
        raise UserError(
            f"{has}, but the run needs {_gigabytes(once + each)} for its first checkpoint{copy}; "
            "make room, or set run.dir to a folder on another disk"
        )
    if (peak := once + each * _most_new_checkpoints(plan)) > disk.free:
        logger.warning(
            "%s, and the run will stop when that is full: its checkpoints need %s. Make room, or "
            "lower checkpoint.keep",
            *(has, _gigabytes(peak)),
        )


def _trained_bytes(plan: RunPlan, model: PreTrainedModel) -> int:
    """Return the least that the trained weights and their optimizer state take in a checkpoint."""
    optim = plan.config.optim
    states = values_per_weight(optim, 1) if optim.name in OPTIMIZERS.built_in else 0
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return int(_SAVED_ITEM_BYTES * trained * (1 + states))


def _frozen_bytes(model: PreTrainedModel, unchanged: Container[str]) -> int:
    """Return the size of the frozen weights that the run must write itself."""
    if frozen_source(model.config.to_diff_dict()):
        return 0
    return sum(
        weight.nbytes
        for name, weight in model.named_parameters()
        if not weight.requires_grad and plain_name(name) not in unchanged
    )


def _most_new_checkpoints(plan: RunPlan) -> int:
    """Return how many more than now the run will have at once. One is deleted after the next."""
    settings = plan.config.checkpoint
    checkpoint = plan.continued_checkpoint
    steps_left = plan.steps - (checkpoint.manifest.step if checkpoint else 0)
    saves = math.ceil(steps_left / settings.every) if settings.every else 1
    return min(saves, settings.keep + 1 - len(plan.folder.checkpoint_folders()))


def _has_links(folder: Path) -> bool:
    with writing(folder), tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
        Path(scratch, "file").touch()
        return link(Path(scratch, "file"), Path(scratch, "link"))


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"

"""Keeps a run from taking steps that the disk has no room to save.

Before the first step, it counts only what the run is sure to need. Which steps will be the best, or
saved by the clock, is not known then, so each checkpoint is followed by a look at the next.
"""

import math
import shutil
import tempfile
from collections.abc import Container, Iterable
from pathlib import Path

from transformers import PreTrainedModel

from moe_train.checkpoint.frozen_files import FROZEN
from moe_train.checkpoint.original import ORIGINAL
from moe_train.config.seams import OPTIMIZERS
from moe_train.errors import TrainingError, UserError
from moe_train.files import link, writing
from moe_train.models.architectures import frozen_source
from moe_train.models.initial_weights import plain_name
from moe_train.optim.trial import values_per_weight
from moe_train.training.plan import RunPlan

_SAVED_ITEM_BYTES = 4


def check_room(
    plan: RunPlan, model: PreTrainedModel, unchanged: Container[str], to_copy: int
) -> None:
    """Refuse a run whose checkpoints cannot fit.

    Args:
        model: still empty and whole.
        unchanged: the weights that checkpoints take from the pretrained model's files.
        to_copy: the bytes of those files that the run has yet to copy.
    """
    folder = plan.folder.path
    free = free_bytes(folder)
    has_links = _has_links(folder)
    forked = _forked_bytes(plan, has_links)
    once = to_copy + forked
    if plan.continued_checkpoint:
        each = _bytes_of_another(plan.continued_checkpoint.folder, has_links)
    elif has_links:
        each = _trained_bytes(plan, model)
        once += _frozen_bytes(model, unchanged)
    else:
        each = _trained_bytes(plan, model) + _frozen_bytes(model, unchanged) + to_copy
    held = 1 if forked else len(plan.folder.checkpoint_folders())
    count = _most_new_checkpoints(plan, held)
    needed = once + count * each
    if needed <= free:
        return
    what = f"{count} checkpoints at once" if count > 1 else "its next checkpoint"
    copy = f", of which {_gigabytes(to_copy)} is its copy of the base model" if to_copy else ""
    raise UserError(
        f"the disk of {folder} has {_gigabytes(free)} free, but the run needs {_gigabytes(needed)} "
        f"for {what}{copy}; make room, or set run.dir to a folder on another disk"
        f"{_with_fewer(free - once, each, held)}"
    )


def check_room_for_another(checkpoint: Path) -> None:
    """Stop a run whose present step is in that checkpoint, if one more of its size cannot fit."""
    run = checkpoint.parents[1]
    needed = _bytes_of_another(checkpoint, _has_links(run))
    free = free_bytes(run)
    if needed > free:
        raise TrainingError(
            f"the disk of {run} has {_gigabytes(free)} free, and the next checkpoint needs "
            f"{_gigabytes(needed)}, so the run has stopped with all of its steps saved in "
            f"{checkpoint.name}; make room, and resume it"
        )


def free_bytes(folder: Path) -> float:
    """Return the room on a folder's disk. One of no size, as a mounted bucket, has no limit."""
    disk = shutil.disk_usage(folder)
    return disk.free if disk.total else math.inf


def _with_fewer(room: float, each: int, held: int) -> str:
    """Return the advice to keep fewer checkpoints, if that would do."""
    if room < each:
        return ""
    keep = held + int(room // each) - 1
    if keep:
        return f". It would also fit with checkpoint.keep={keep} checkpoint.keep_best=false"
    return ". It would also fit with checkpoint.every=0 checkpoint.keep_best=false"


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


def _bytes_of_another(checkpoint: Path, has_links: bool) -> int:
    """Return the room that one more checkpoint like this takes. It links to what it can."""
    shared = (FROZEN, ORIGINAL) if has_links else ()
    return _size_of(path for path in checkpoint.glob("*") if not path.name.startswith(shared))


def _forked_bytes(plan: RunPlan, has_links: bool) -> int:
    """Return the size of a fork's first checkpoint, unless it can link to its parent's."""
    if plan.start.kind != "fork":
        return 0
    assert plan.continued_checkpoint is not None
    parent = plan.continued_checkpoint.folder
    is_linked = has_links and parent.stat().st_dev == plan.folder.path.stat().st_dev
    return 0 if is_linked else _size_of([parent])


def _most_new_checkpoints(plan: RunPlan, held: int) -> int:
    """Return how many more than those `held` the run is sure to have at once.

    An old checkpoint is deleted only when the new one is whole.
    """
    settings = plan.config.checkpoint
    checkpoint = plan.continued_checkpoint
    step = checkpoint.manifest.step if checkpoint else 0
    saves = math.ceil(plan.steps / settings.every) - step // settings.every if settings.every else 1
    return max(1, min(saves, settings.keep + 1 - held))


def _size_of(paths: Iterable[Path]) -> int:
    """Return the size of some files and folders."""
    files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return sum(file.stat().st_size for file in files)


def _has_links(folder: Path) -> bool:
    with writing(folder), tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
        Path(scratch, "file").touch()
        return link(Path(scratch, "file"), Path(scratch, "link"))


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"

"""A run's checkpoints: their names, the newest intact one, and which to delete."""

import logging
import os
import re
from collections.abc import Callable, Container
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import remove_folder, user_path

logger = logging.getLogger(__name__)


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06d}"


def saved_steps(run: RunFolder) -> list[int]:
    """Return the steps that have a checkpoint, oldest first."""
    return numbered_steps(run.checkpoints)


def numbered_steps(folder: Path) -> list[int]:
    """Return the steps that name a folder's subfolders, oldest first."""
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def newest_intact(run: RunFolder, open_checked: Callable[[Path], Checkpoint]) -> Checkpoint | None:
    """Return the newest checkpoint that opens, or None if the run has none at all."""
    steps = saved_steps(run)
    for step in reversed(steps):
        try:
            return open_checked(checkpoint_path(run, step))
        except DamagedCheckpoint as damage:
            if step == steps[0]:
                raise DamagedCheckpoint(f"{damage}, and there is no older one") from damage
            logger.warning("%s; trying an older one", damage)
    return None


def set_aside_later(run: RunFolder, step: int) -> None:
    """Rename the damaged checkpoints that a resume from `step` has passed over."""
    for later in saved_steps(run):
        if later > step:
            path = checkpoint_path(run, later)
            aside = path.with_name(f"damaged-{path.name}")
            remove_folder(aside)
            path.rename(aside)


def prune(run: RunFolder, keep: Container[int | None]) -> None:
    """Delete the checkpoints of all steps but those in `keep`."""
    for step in [step for step in saved_steps(run) if step not in keep]:
        path = checkpoint_path(run, step)
        # Renamed first, so that a kill leaves no half-deleted checkpoint under a real name.
        remove_folder(path.rename(path.with_name(f".{path.name}.partial")))


def is_checkpoint(path: Path) -> bool:
    """Say whether a folder is one checkpoint or an average, even if it has lost its manifest."""
    return (path / MANIFEST).exists() or (path / "model-00000.safetensors").exists()


def open_trained(run: str | os.PathLike[str]) -> Checkpoint:
    """One checkpoint's folder, or a run folder's newest intact checkpoint, to use its model."""

    def open_checked(folder: Path) -> Checkpoint:
        checkpoint = Checkpoint(folder)
        checkpoint.check(with_optimizer=False)
        return checkpoint

    path = user_path(run)
    if is_checkpoint(path) and not saved_steps(RunFolder(path)):
        return open_checked(path)
    if not path.is_dir():
        raise UserError(f"{path} is not a folder; give a run folder or one of its checkpoints")
    if (path / "config.json").is_file() and not saved_steps(RunFolder(path)):
        raise UserError(
            f"{path} is a transformers model, not a run; give the run that it came from, or "
            "train from it with model.pretrained"
        )
    if (checkpoint := newest_intact(RunFolder(path), open_checked)) is None:
        raise UserError(f"{path} holds no checkpoint; give a run folder that has saved one")
    return checkpoint


def open_newest(run: str | os.PathLike[str]) -> Checkpoint:
    """Open it for a result that lasts, which must not come from older weights unasked."""
    folder = RunFolder(user_path(run))
    if len(steps := saved_steps(folder)) < 2:
        return open_trained(run)
    try:
        return open_trained(checkpoint_path(folder, steps[-1]))
    except DamagedCheckpoint as damage:
        raise DamagedCheckpoint(
            f"{damage}. Resume the run to train those steps again, or give an older checkpoint, "
            f"such as {checkpoint_path(folder, steps[-2])}"
        ) from damage


def load_model(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> PreTrainedModel:
    """A run's model, as a transformers causal LM in fp32 and evaluation mode. LoRA is merged."""
    return open_trained(run).model(torch.device(device), whole=True)


def load_tokenizer(run: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer that a run's model was trained with."""
    return open_trained(run).tokenizer()

"""A run's checkpoints: their names, the newest intact one, and which to delete."""

import logging
from collections.abc import Callable, Container
from pathlib import Path

from moe_train.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.run_folder import RunFolder, step_folders
from moe_train.files import remove_folder

logger = logging.getLogger(__name__)


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06d}"


def saved_steps(run: RunFolder) -> list[int]:
    """Return the steps that have a checkpoint, oldest first."""
    return list(step_folders(run.checkpoints))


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

"""Checks a checkpoint's files, and remakes a damaged one that all of the run's checkpoints share.

Such a file holds only what the run started from. The result counts only if it has the checksum that
was recorded, so a base model that has changed since can do no harm.
"""

import logging
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from moe_train.checkpoint.frozen_files import FROZEN
from moe_train.checkpoint.manifest import DamagedCheckpoint, FileEntry, damage_of
from moe_train.checkpoint.original import INDEX, ORIGINAL, OriginalIndex
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.shared_files import damage_of_shared
from moe_train.errors import UserError, first_line
from moe_train.files import flush_to_disk, link_or_copy, naming_file

logger = logging.getLogger(__name__)


def check_and_repair(
    checkpoint: Checkpoint, part: int = 0, of: int = 1, with_optimizer: bool = True
) -> None:
    """Compare the files with their checksums. Ranks can each take one `part` of them."""
    files = checkpoint.manifest.files
    names = [name for name in files if with_optimizer or not name.startswith("optimizer")]
    for name in names[part::of]:
        check_file(checkpoint, name, files[name])


def check_original_weights(checkpoint: Checkpoint, part: int, of: int) -> None:
    """Check one part of `original/`, if it has weights of the model. Its index must be intact.

    A single process can leave that to the first use of those weights.
    """
    if checkpoint.manifest.unchanged and INDEX in checkpoint.manifest.files:
        files = OriginalIndex.of(checkpoint.folder / ORIGINAL).files
        for name in list(files)[part::of]:
            check_file(checkpoint, f"{ORIGINAL}/{name}", files[name])


def check_file(checkpoint: Checkpoint, name: str, entry: FileEntry) -> None:
    """Refuse a damaged file, unless it is a shared one that can be repaired."""
    folder = checkpoint.folder
    path = folder / name
    is_shared = name.startswith((FROZEN, f"{ORIGINAL}/"))
    damage = damage_of_shared(path, entry) if is_shared else damage_of(path, entry)
    if damage is None:
        return
    if not is_shared:
        raise DamagedCheckpoint.at(folder, f"{name} {damage}")
    try:
        if not path.parent.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{path.parent} is a link that leads out of the checkpoint")
        with naming_file(path), tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
            intact = _intact_copy(checkpoint, name, entry, Path(scratch))
            flush_to_disk(intact)
            checkpoint.close()
            path.parent.mkdir(exist_ok=True)
            intact.replace(path)
    except (UserError, OSError, SafetensorError) as error:
        fault = f"{name} {damage}, and cannot be repaired: {first_line(error)}"
        raise DamagedCheckpoint.at(folder, fault) from error
    logger.warning("%s %s, so it has been restored from what the run started with", path, damage)


def _intact_copy(checkpoint: Checkpoint, name: str, entry: FileEntry, scratch: Path) -> Path:
    """Take the file from another checkpoint if one has it whole, or else make it as the run did."""
    from moe_train.loading.first_files import remade_files  # which opens checkpoints itself

    checkpoints = checkpoint.folder.absolute().parent
    for other in [*checkpoints.glob("step-*"), checkpoints.parent]:  # the run has `original/` too
        if not damage_of_shared(other / name, entry):
            link_or_copy(other / name, scratch / "copy")
            return scratch / "copy"
    for path in remade_files(checkpoint, name, scratch):
        if not damage_of_shared(path, entry):
            return path
    config = checkpoint.config()
    start = config.run.init_from or config.model.pretrained or "the run's seed"
    raise UserError(f"{start} does not give the same file; restore that, or a backup")

"""Makes anew a damaged file that all of a run's checkpoints share, and that would cost them all.

Such a file holds only what the run started from. The result counts only if it has the checksum that
was recorded, so a base model that has changed since can do no harm.
"""

import logging
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from moe_train.checkpoint.catalog import newest_intact
from moe_train.checkpoint.manifest import MANIFEST, DamagedCheckpoint, FileEntry, damage_of
from moe_train.checkpoint.original import ORIGINAL, write_original
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.slices import save_shards
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.engines.distributed.ranks import local_device
from moe_train.errors import UserError, first_line
from moe_train.files import flush_to_disk, link_or_copy, naming_file
from moe_train.loading.transformers_source import Pretrained
from moe_train.loading.upcycling import upcycled_tensor
from moe_train.models.architectures import architecture_of
from moe_train.models.initial_weights import Source, initialize
from moe_train.records import Shard

logger = logging.getLogger(__name__)


def repair(checkpoint: Checkpoint, name: str, entry: FileEntry, damage: str) -> None:
    """Replace a file of frozen weights or of `original/`, or say why that cannot be done."""
    folder, path = checkpoint.folder, checkpoint.folder / name
    try:
        if not path.parent.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{path.parent} is a link that leads out of the checkpoint")
        with naming_file(path), tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
            intact = _intact_copy(checkpoint, name, entry, Path(scratch))
            flush_to_disk(intact)
            path.parent.mkdir(exist_ok=True)
            intact.replace(path)
    except (UserError, OSError, SafetensorError) as error:
        fault = f"{name} {damage}, and cannot be repaired: {first_line(error)}"
        raise DamagedCheckpoint.at(folder, fault) from error
    logger.warning("%s %s, so it has been restored from what the run started with", path, damage)


def _intact_copy(checkpoint: Checkpoint, name: str, entry: FileEntry, scratch: Path) -> Path:
    """Take it from another checkpoint if one has it whole, and else make it as the run did."""
    for other in checkpoint.folder.absolute().parent.glob("step-*"):
        if not damage_of(other / name, entry):
            link_or_copy(other / name, scratch / "copy")
            return scratch / "copy"
    config = checkpoint.config()
    if name.startswith(f"{ORIGINAL}/"):
        write_original(_base_model(config), scratch / ORIGINAL)
    else:
        save_shards(scratch / name, _first_values(checkpoint, name))
    if damage_of(scratch / name, entry):
        start = config.run.init_from or config.model.pretrained or "the run's seed"
        raise UserError(f"{start} does not give the same file; restore that, or a backup")
    return scratch / name


def _base_model(config: Config) -> Pretrained:
    model = config.model
    files = Pretrained(str(model.pretrained), model.pinned_revision, model.trust_remote_code)
    files.check()
    return files


def _first_values(checkpoint: Checkpoint, file: str) -> dict[str, Shard]:
    """Return the slices that belong in a file, with the values that the run began with."""
    shards = {}
    for key, tensor in checkpoint.manifest.tensors.items():
        for part in (part for part in tensor.slices if part.file == file):
            dtype = tensor.torch_dtype() or _dtype_in(checkpoint.folder / file, key)
            values = torch.empty(part.length, dtype=dtype, device=local_device())
            shards[key] = Shard(key.removeprefix("model/"), tensor.shape, part.offset, values)
    initialize(checkpoint.skeleton(), shards.values(), checkpoint.config(), _start_of(checkpoint))
    return shards


def _dtype_in(path: Path, key: str) -> torch.dtype:
    """A manifest need not have the dtypes, and most damage leaves a file's header readable."""
    with safe_open(path, "pt") as file:
        dtype: torch.dtype = file.get_tensor(key).dtype
    return dtype


def _start_of(checkpoint: Checkpoint) -> Source:
    config = checkpoint.config()
    if config.run.init_from:
        parent = Path(config.run.init_from)
        if (parent / MANIFEST).exists():
            return Checkpoint(parent).reader()
        if newest := newest_intact(RunFolder(parent), Checkpoint):
            return newest.reader()
        raise UserError(f"{parent}, which the run started from, has no checkpoint")
    if not config.model.pretrained:
        return lambda _: None
    files = _base_model(config)
    if architecture_of(checkpoint.backbone()).is_ours:
        return partial(upcycled_tensor, files.tensor, config)
    return files.lazy

"""Writes again a file that a run wrote from its starting point, for a repair."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from moe_train.checkpoint.catalog import checkpoint_path, is_checkpoint, saved_steps
from moe_train.checkpoint.file_copies import FileCopies
from moe_train.checkpoint.manifest import FileEntry
from moe_train.checkpoint.original import INDEX_FILE, ORIGINAL
from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.slices import save_shards
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.engines.distributed.ranks import local_device
from moe_train.errors import UserError
from moe_train.loading.opening import open_pretrained
from moe_train.loading.original import begin_whole_original, finish_whole_original, weight_files_of
from moe_train.loading.run_source import RunSource
from moe_train.loading.source import ModelSource
from moe_train.loading.starting_point import FirstValues, starting_weights
from moe_train.loading.transformers_source import TransformersSource
from moe_train.loading.transforms import Recipe, transformed_model
from moe_train.loading.views import AsHeld, Merged
from moe_train.models.initial_weights import initialize
from moe_train.records import Shard


def remade_files(checkpoint: Checkpoint, name: str, scratch: Path) -> Iterator[Path]:
    """Yield a file of frozen weights or of `original/`, as each possible start would give it."""
    run = RunSource(checkpoint).with_heads()
    config = run.settings
    if name.startswith(f"{ORIGINAL}/"):
        base = open_pretrained(config.model)
        if checkpoint.manifest.unchanged and base.files:
            _remake_whole_original(scratch / ORIGINAL, base.files, Path(name).name)
        else:
            base.keep_original(scratch / ORIGINAL)
        yield scratch / name
        return
    shards = _empty_shards(checkpoint, name)
    model = transformed_model(Recipe.as_stored(run))
    for source in _possible_starts(config):
        start = FirstValues(starting_weights(source, config, run.tokenizer()), model, config)
        initialize(model, shards.values(), config, AsHeld(start, model, local_device()).tensor)
        save_shards(scratch / name, shards)
        yield scratch / name


def _remake_whole_original(folder: Path, base: TransformersSource, name: str) -> None:
    """Make as much of a folder with the whole model as it takes to have the file of that name."""
    begin_whole_original(folder, base)
    if name == INDEX_FILE:
        entries = {
            file.path.name: FileEntry(size=file.stamp.size, sha256=base.checksum(file))
            for file in base.weights.files
        }
        finish_whole_original(folder, base, entries)
        return
    wanted = [file for file in weight_files_of(base) if file.name == name]
    with ExitStack() as held:
        copies = FileCopies(wanted, folder, held)
        copies.start()
        copies.entries()


def _empty_shards(checkpoint: Checkpoint, file: str) -> dict[str, Shard]:
    """Return a shard for each slice that belongs in a file, by its key."""
    shards = {}
    for key, entry in checkpoint.manifest.tensors.items():
        for place in entry.slices:
            if place.file == file:
                name = key.removeprefix("model/")
                dtype = checkpoint.weight_dtype(name)
                values = torch.empty(place.length, dtype=dtype, device=local_device())
                shards[key] = Shard(name, entry.shape, place.offset, values)
    return shards


def _possible_starts(config: Config) -> Iterator[ModelSource | None]:
    """Yield what the run may have begun from.

    A parent may have gone on since, and an earlier release always merged a parent's adapters.
    """
    if not config.run.init_from:
        yield open_pretrained(config.model) if config.model.pretrained else None
        return
    parent = RunFolder(Path(config.run.init_from))
    folders = [checkpoint_path(parent, step) for step in reversed(saved_steps(parent))]
    if not (folders or is_checkpoint(parent.path)):
        raise UserError(f"{parent.path}, which the run started from, has no checkpoint")
    for folder in folders or [parent.path]:
        source = RunSource(Checkpoint(folder)).with_heads()
        if source.added:
            yield Merged(source)  # first, since only going on with the adapters can be refused
        yield source

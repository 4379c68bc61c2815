"""Saves a checkpoint. Each rank writes what it owns, and nothing is gathered."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from moe_train.checkpoint.frozen_files import frozen_name, link_to_earlier
from moe_train.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER,
    FileEntry,
    Manifest,
    describe_file,
    model_key,
    optimizer_key,
)
from moe_train.checkpoint.original import INDEX, ORIGINAL, link_original
from moe_train.checkpoint.slices import Stored, save_shards, slices_in, tensor_entries
from moe_train.config.schema import Config
from moe_train.engines.engine import Engine
from moe_train.errors import TrainingError
from moe_train.files import flush_to_disk, naming_file, publish_folder, remove_folder
from moe_train.models.architectures import frozen_source
from moe_train.models.builder import settings_of
from moe_train.models.initial_weights import saved_buffers
from moe_train.records import Shard


class _Written(NamedTuple):
    slices: list[Stored]
    files: dict[str, FileEntry]
    counters: dict[str, float]
    numbers: dict[str, float]


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    try:
        with naming_file(folder):
            yield
    except OSError as error:
        raise TrainingError(
            f"cannot save {folder}: {error}. Earlier checkpoints are untouched"
        ) from error


def save_checkpoint(
    folder: Path,
    step: int,
    engine: Engine,
    config: Config,
    tokenizer: PreTrainedTokenizerBase,
    state: dict[str, Any],
    original: Path | None = None,
) -> None:
    """Call it on every rank. The folder appears only when it is whole."""
    draft = folder.with_name(f".{folder.name}.partial")

    @saving(folder)
    def begin() -> None:
        for leftover in folder.parent.glob(".*.partial"):
            remove_folder(leftover)
        draft.mkdir(parents=True)

    @saving(folder)
    def finish() -> None:
        with naming_file(draft / TOKENIZER):
            tokenizer.save_pretrained(draft / TOKENIZER)
        files = {name: entry for part in written for name, entry in part.files.items()}
        for path in sorted(filter(Path.is_file, (draft / TOKENIZER).rglob("*"))):
            files[path.relative_to(draft).as_posix()] = describe_file(path)
        if original and original.exists():
            link_original(original, draft / ORIGINAL)
            files[INDEX] = describe_file(draft / INDEX)  # which has the others' checksums
        manifest = Manifest(
            step=step,
            config=config.model_dump(mode="json"),
            backbone=settings_of(engine.model.config),
            generation=engine.model.generation_config.to_diff_dict(),
            optimizer_counters={k: v for part in written for k, v in part.counters.items()},
            optimizer_numbers={k: v for part in written for k, v in part.numbers.items()},
            state=state,
            tensors=tensor_entries(stored for part in written for stored in part.slices),
            files=files,
        )
        with naming_file(draft / MANIFEST):
            manifest.save(draft)
        publish_folder(draft, folder)

    try:
        engine.ranks.on_first(begin)
        written = engine.ranks.on_each(saving(folder)(lambda: _write_own(draft, engine)))
        engine.ranks.on_first(finish)
    finally:
        if engine.ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)  # a full disk needs the room back


def _write_own(draft: Path, engine: Engine) -> _Written:
    moments, counters = engine.optimizer_state()
    weights = [shard for shard in engine.weights() if engine.owns(shard.name)]
    if engine.ranks.is_first:
        weights += saved_buffers(engine.model)
    frozen = {model_key(shard.name): shard for shard in weights if shard.name in engine.frozen}
    contents: dict[str, dict[str, Shard]] = {
        "model": {model_key(s.name): s for s in weights if s.name not in engine.frozen},
        "optimizer": {
            optimizer_key(key, shard.name): shard
            for key, shards in moments.items()
            for shard in shards
            if engine.owns(shard.name)
        },
    }
    numbers = {key: n for key, n in counters.items() if not isinstance(n, Tensor)}
    scalars = {key: float(n) for key, n in counters.items() if isinstance(n, Tensor)}
    written = _Written([], {}, scalars, numbers)
    rank = engine.ranks.rank
    files = {draft / f"{kind}-{rank:05d}.safetensors": own for kind, own in contents.items()}
    if frozen and not frozen_source(engine.model.config.to_diff_dict()):
        path = draft / frozen_name(rank, frozen)
        if entry := link_to_earlier(path):
            written.files[path.name] = entry
            written.slices.extend(slices_in(path, frozen))
        else:
            files[path] = frozen
    for path, shards in files.items():
        if stored := save_shards(path, shards):
            flush_to_disk(path)
            written.files[path.name] = describe_file(path)
            written.slices.extend(stored)
    return written

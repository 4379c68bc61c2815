"""Saves a checkpoint. Each rank writes what it owns, and nothing is gathered."""

import shutil
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save as as_safetensors
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from moe_train.checkpoint.frozen_files import FrozenFiles
from moe_train.checkpoint.manifest import (
    BATCH,
    MANIFEST,
    TOKENIZER,
    FileEntry,
    Manifest,
    describe_file,
    dtype_name,
    model_key,
    optimizer_key,
)
from moe_train.checkpoint.original import INDEX, KeptOriginal
from moe_train.checkpoint.slices import (
    SavedSlice,
    save_shards,
    slices_in,
    split_for_files,
    tensor_entries,
)
from moe_train.config.schema import Config
from moe_train.engines.distributed.capacity import room_for_a_copy
from moe_train.engines.engine import Engine
from moe_train.errors import TrainingError
from moe_train.files import flush_to_disk, naming_file, publish_folder, remove_folder
from moe_train.models.architectures import frozen_source
from moe_train.models.builder import settings_of
from moe_train.models.held_weights import encodings
from moe_train.models.initial_weights import plain_name, saved_buffers
from moe_train.records import NOTHING, Shard

_LEAST_FOR_BACKGROUND = 100_000_000  # bytes. Less is written in a moment
_HEADROOM = 3  # for the copy, the file as safetensors builds it, and the steps meanwhile


class _Written(NamedTuple):
    """What one rank has written."""

    slices: list[SavedSlice]
    files: dict[str, FileEntry]
    counters: dict[str, float]
    numbers: dict[str, float]


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """Turn a write that fails into a `TrainingError` that names the folder."""
    try:
        with naming_file(folder):
            yield
    except OSError as error:
        raise TrainingError(
            f"cannot save {folder}: {error}. Earlier checkpoints are untouched"
        ) from error


class Save:
    """The saving of one checkpoint, which appears only when it is whole. All ranks take part."""

    def __init__(
        self,
        folder: Path,
        step: int,
        engine: Engine,
        config: Config,
        tokenizer: PreTrainedTokenizerBase,
        state: dict[str, Any],
        unchanged: Container[str] = (),
        frozen_files: FrozenFiles | None = None,
        batch: Mapping[str, Tensor] = NOTHING,
    ) -> None:
        """`unchanged` are the frozen weights that are in the run's `original` folder."""
        self.folder = folder
        self._draft = folder.with_name(f".{folder.name}.partial")
        self._ranks = engine.ranks
        self._tokenizer = tokenizer
        self._batch = batch
        self._state = _RankState.of(engine, unchanged)
        self._encodings = {model_key(name): each for name, each in encodings(engine.model).items()}
        self._frozen_files = frozen_files or FrozenFiles(engine.ranks.rank)
        self._manifest = partial(
            Manifest,
            step=step,
            config=config.model_dump(mode="json"),
            backbone=settings_of(engine.model.config),
            generation=engine.model.generation_config.to_diff_dict(),
            state=state,
            unchanged={
                plain_name(name): dtype_name(weight.dtype)
                for name, weight in engine.model.named_parameters()
                if plain_name(name) in unchanged
            },
        )
        self._writing: Future[_Written] | None = None
        self._ranks.on_first(saving(folder)(self._make_draft))

    def is_large(self) -> bool:
        """Return whether any rank has so much to write that training should not wait for it."""
        return bool(self._ranks.max(self._state.changing_bytes >= _LEAST_FOR_BACKGROUND))

    def changing_bytes(self) -> int:
        """Return the size of all ranks' trained weights and optimizer state."""
        return sum(self._ranks.on_each(lambda: self._state.changing_bytes))

    def has_room_for_a_copy(self) -> bool:
        """Return whether all ranks have the memory that `start` takes."""
        return not self._ranks.max(_HEADROOM * self._state.changing_bytes > room_for_a_copy())

    def start(self) -> None:
        """Write from a copy, so that training may go on until `finish`."""
        pool = ThreadPoolExecutor(1)
        self._writing = pool.submit(self._write, self._state.copied())
        pool.shutdown(wait=False)

    @property
    def is_writing(self) -> bool:
        return bool(self._writing and not self._writing.done())

    def wait_for_thread(self) -> None:
        """Wait until any writing in the background has ended. `finish` reports its errors."""
        if self._writing:
            wait([self._writing])

    def finish(self, original: KeptOriginal | None = None) -> None:
        """Write the files, or wait for `start` to have written them, and publish the folder."""
        write = self._writing.result if self._writing else partial(self._write, self._state)
        try:
            written = self._ranks.on_each(saving(self.folder)(write))
            self._ranks.on_first(saving(self.folder)(partial(self._publish, written, original)))
        finally:
            if self._ranks.is_first:
                shutil.rmtree(self._draft, ignore_errors=True)  # a full disk needs the room back

    def _write(self, state: "_RankState") -> _Written:
        written = _Written([], {}, state.counters, state.numbers)
        for path, shards, entry in self._frozen_files.save(self._draft, state.frozen):
            written.files[path.name] = entry
            written.slices.extend(slices_in(path, shards))
        for kind, shards in state.changing.items():
            for place, piece in enumerate(split_for_files(shards)):
                suffix = f"-{place}" if place else ""
                path = self._draft / f"{kind}-{self._ranks.rank:05d}{suffix}.safetensors"
                written.slices.extend(save_shards(path, piece))
                flush_to_disk(path)
                written.files[path.name] = describe_file(path)
        return written

    def _make_draft(self) -> None:
        for leftover in self.folder.parent.glob(".*.partial"):
            remove_folder(leftover)
        self._draft.mkdir(parents=True)

    def _publish(self, written: list[_Written], original: KeptOriginal | None) -> None:
        draft = self._draft
        with naming_file(draft / TOKENIZER):
            self._tokenizer.save_pretrained(draft / TOKENIZER)
        files = {name: entry for part in written for name, entry in part.files.items()}
        for path in sorted(filter(Path.is_file, (draft / TOKENIZER).rglob("*"))):
            files[path.relative_to(draft).as_posix()] = describe_file(path)
        if self._batch:
            (draft / BATCH).write_bytes(as_safetensors(dict(self._batch)))
            files[BATCH] = describe_file(draft / BATCH)
        if original:
            files[INDEX] = original.index_entry
            original.link_into(draft)
        slices = (stored for part in written for stored in part.slices)
        manifest = self._manifest(
            optimizer_counters={k: v for part in written for k, v in part.counters.items()},
            optimizer_numbers={k: v for part in written for k, v in part.numbers.items()},
            tensors=tensor_entries(slices, self._encodings),
            files=files,
        )
        with naming_file(draft / MANIFEST):
            manifest.save(draft)
        publish_folder(draft, self.folder)


class _RankState(NamedTuple):
    """What one rank saves."""

    changing: dict[str, dict[str, Shard]]  # by the start of its file's name
    frozen: dict[str, Shard]
    counters: dict[str, float]
    numbers: dict[str, float]

    @classmethod
    def of(cls, engine: Engine, unchanged: Container[str]) -> "_RankState":
        owned = [shard for shard in engine.weights() if engine.owns(shard.name)]
        weights = [shard for shard in owned if plain_name(shard.name) not in unchanged]
        if engine.ranks.is_first:
            weights += saved_buffers(engine.model)
        trained = {model_key(s.name): s for s in weights if s.name not in engine.frozen}
        frozen = {model_key(s.name): s for s in weights if s.name in engine.frozen}
        if frozen_source(engine.model.config.to_diff_dict()):  # checkpoints only name it
            frozen = {}
        moments, counters = engine.optimizer_state()
        optimizer = {
            optimizer_key(key, shard.name): shard
            for key, shards in moments.items()
            for shard in shards
            if engine.owns(shard.name)
        }
        return cls(
            changing={"model": trained, "optimizer": optimizer},
            frozen=frozen,
            counters={key: float(n) for key, n in counters.items() if isinstance(n, Tensor)},
            numbers={key: n for key, n in counters.items() if not isinstance(n, Tensor)},
        )

    @property
    def changing_bytes(self) -> int:
        return sum(s.values.nbytes for shards in self.changing.values() for s in shards.values())

    def copied(self) -> "_RankState":
        """Return the state with a copy on the CPU of all that training goes on to change."""
        copies = {}
        for kind, shards in self.changing.items():
            copies[kind] = {
                key: shard._replace(values=shard.values.to("cpu", copy=True))
                for key, shard in shards.items()
            }
        return self._replace(changing=copies)

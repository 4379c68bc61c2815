"""Writes a run's checkpoints, one at a time, in the background where that pays."""

import uuid
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from moe_train.checkpoint.catalog import checkpoint_path, prune
from moe_train.checkpoint.frozen_files import FrozenFiles
from moe_train.checkpoint.manifest import LINEAGE
from moe_train.checkpoint.migration import open_manifest
from moe_train.checkpoint.writer import Save
from moe_train.engines.engine import Engine
from moe_train.files import flush_to_disk
from moe_train.models.initial_weights import plain_name
from moe_train.offload.pages import let_go
from moe_train.progress import progress
from moe_train.training.plan import RunPlan
from moe_train.training.run_dir.frozen_watch import FrozenWatch
from moe_train.training.run_dir.original import OriginalKeeper
from moe_train.training.run_dir.room import check_room_for_another, free_bytes


class Saver:
    """A save is begun, perhaps written in the background, and finished, on every rank alike."""

    def __init__(
        self,
        plan: RunPlan,
        engine: Engine,
        original: OriginalKeeper,
        beat: Callable[[], None],
        is_awaited: bool,
    ) -> None:
        """Make a saver, which writes nothing yet.

        Args:
            beat: tells a watchdog that the run is alive.
            is_awaited: a callback expects each checkpoint in the step that made it.
        """
        self._folder = plan.folder
        self._config = plan.config
        self._corpus = plan.corpus
        self._engine = engine
        self._original = original
        self._beat = beat
        self._is_awaited = is_awaited
        self._lineage = _lineage_of(plan)
        release = let_go if plan.workload.offload == "disk" else None
        self._frozen_files = FrozenFiles(engine.ranks.rank, release)
        self._watch = FrozenWatch(engine, original.unchanged, release)
        self._pending: Save | None = None
        self._keep: Collection[int] = ()
        self._has_own_files = False

    def prepare_to_lend(self) -> None:
        """Have saves look at the frozen weights from now on, since a callback may change them."""
        self._watch.begin()

    def take_up_original(self) -> None:
        """Make the run independent of its pretrained model's files, if it now has its own."""
        if self._has_own_files or not self._original.put_in_place():
            return
        # Moving a mapping undoes what was written to it, which a save must not see.
        changes = [(shard.values, shard.values.clone()) for shard in self._watch.changed()]
        if changes and self._pending:
            self._pending.wait_for_thread()
        self._engine.ranks.on_each(self._original.move_mappings)
        for values, changed in changes:
            values.copy_(changed)
        self._has_own_files = True

    def begin(
        self,
        step: int,
        state: Mapping[str, Any],
        batch: Mapping[str, Tensor],
        keep: Collection[int],
    ) -> None:
        """Begin a step's checkpoint. Once it is whole, only those of the steps in `keep` stay."""
        ranks = self._engine.ranks
        if ranks.is_first:
            flush_to_disk(self._folder.metrics)
        if self._watch.has_begun:
            self._frozen_files.forget_weights()
        changed = {plain_name(shard.name) for shard in self._watch.changed()}
        unchanged = self._original.unchanged.difference(*ranks.on_each(lambda: changed))
        self._pending = Save(
            checkpoint_path(self._folder, step),
            step,
            self._engine,
            self._config,
            self._corpus.tokenizer,
            {**self._run_facts(), **state},
            unchanged,
            self._frozen_files,
            batch,
        )
        self._keep = keep

    def suits_background(self) -> bool:
        """Return whether training should go on while the begun checkpoint is written."""
        assert self._pending is not None
        setting = self._config.checkpoint.background
        if not setting or self._may_fill_the_disk():
            return False
        if setting != "auto":
            return True
        if self._is_awaited:
            return False
        if not self._has_own_files:  # for which the steps would otherwise wait
            return self._pending.has_room_for_a_copy()
        # A quantised run has given up speed for memory already, and a copy would take it back.
        if self._config.model.quantize:
            return False
        return self._pending.is_large() and self._pending.has_room_for_a_copy()

    def _may_fill_the_disk(self) -> bool:
        """Return whether the begun checkpoint may be the last that fits, so no step can follow."""
        assert self._pending is not None
        free = self._engine.ranks.on_first(partial(free_bytes, self._folder.path))
        return free < 2 * self._pending.changing_bytes()

    def check_room_after(self, step: int) -> None:
        """Stop the run if this step's checkpoint is whole, and the disk cannot take another."""
        if self._pending is None:
            checkpoint = checkpoint_path(self._folder, step)
            self._engine.ranks.on_first(partial(check_room_for_another, checkpoint))

    def write_in_background(self) -> None:
        assert self._pending is not None
        self._pending.start()

    def is_written(self) -> bool:
        """Return whether every rank has written its part of a checkpoint that is not finished."""
        if self._pending is None or not self._has_own_files:
            return False
        return not self._engine.ranks.max(self._pending.is_writing)

    def finish(self) -> Path | None:
        """Publish the begun checkpoint and return its folder, or None if none has been begun."""
        save = self._pending
        if save is None:
            return None
        try:
            self._original.wait(self._beat)
            self.take_up_original()
        finally:
            self._pending = None  # one that fails is not tried again
        with progress("saving the checkpoint"):
            save.finish(self._original.kept)
        self._engine.ranks.on_first(lambda: prune(self._folder, self._keep))
        return save.folder

    def _run_facts(self) -> dict[str, Any]:
        """Return what every checkpoint records of the run's data and ancestors."""
        corpus = self._corpus
        return {
            "has_chats": corpus.has_chats,
            "corpus": corpus.fingerprint(),
            "sources": [store.info.sha256 for store in corpus.train.values()],
            "reading": corpus.reading,
            LINEAGE: self._lineage,
        }


def _lineage_of(plan: RunPlan) -> list[str]:
    """Return names for the ancestors of the run's weights. Related runs have one in common."""
    if plan.continued_checkpoint:
        return list(plan.continued_checkpoint.manifest.state[LINEAGE])
    if plan.config.run.init_from:
        return list(open_manifest(Path(plan.config.run.init_from)).state[LINEAGE])
    return [uuid.uuid4().hex]

"""Writes a run's checkpoints, one at a time, in the background where that pays."""

import uuid
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, prune
from moe_train.checkpoint.frozen_files import FrozenFiles
from moe_train.checkpoint.manifest import LINEAGE
from moe_train.checkpoint.migration import open_manifest
from moe_train.checkpoint.original import KeptOriginal
from moe_train.checkpoint.writer import Save
from moe_train.engines.engine import Engine
from moe_train.files import flush_to_disk
from moe_train.training.plan import RunPlan


class Saver:
    """A save is begun, perhaps written in the background, and finished, on every rank alike."""

    def __init__(self, plan: RunPlan, engine: Engine, is_awaited: bool) -> None:
        """`is_awaited` says that a callback expects each checkpoint in the step that made it."""
        self._folder = plan.folder
        self._config = plan.config
        self._corpus = plan.corpus
        self._engine = engine
        self._is_awaited = is_awaited
        self._lineage = _lineage_of(plan)
        self._frozen_files = FrozenFiles(engine.ranks.rank)
        self._pending: Save | None = None
        self._keep: Collection[int] = ()

    def recheck_frozen_weights(self) -> None:
        """Make the next save look at the frozen weights again, since they may have changed."""
        self._frozen_files.forget_weights()

    def begin(self, step: int, state: Mapping[str, Any], keep: Collection[int]) -> None:
        """Begin a step's checkpoint. Once it is whole, only those of the steps in `keep` stay."""
        if self._engine.ranks.is_first:
            flush_to_disk(self._folder.metrics)
        self._pending = Save(
            checkpoint_path(self._folder, step),
            step,
            self._engine,
            self._config,
            self._corpus.tokenizer,
            {**self._run_facts(), **state},
            self._original,
            self._frozen_files,
        )
        self._keep = keep

    def suits_background(self) -> bool:
        """Return whether training should go on while the begun checkpoint is written."""
        assert self._pending is not None
        setting = self._config.checkpoint.background
        if setting != "auto":
            return setting
        # A quantised run has given up speed for memory already, and a copy would take it back.
        if self._is_awaited or self._config.model.quantize:
            return False
        return self._pending.suits_background()

    def write_in_background(self) -> None:
        assert self._pending is not None
        self._pending.start()

    def is_written(self) -> bool:
        """Return whether every rank has written its part of a checkpoint that is not finished."""
        return self._pending is not None and not self._engine.ranks.max(self._pending.is_writing)

    def finish(self) -> Path | None:
        """Publish the begun checkpoint and return its folder, or None if none has been begun."""
        save = self._pending
        if save is None:
            return None
        self._pending = None  # one that fails is not tried again
        save.finish()
        self._engine.ranks.on_first(lambda: prune(self._folder, self._keep))
        return save.folder

    @cached_property
    def _original(self) -> KeptOriginal | None:
        """The pretrained model's files, which reach the folder after this object is made."""
        return KeptOriginal.of(self._folder)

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

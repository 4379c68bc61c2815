"""Writes a run's checkpoints, one at a time, in the background where that pays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, prune
from moe_train.checkpoint.frozen_files import FrozenFiles
from moe_train.checkpoint.original import KeptOriginal
from moe_train.checkpoint.writer import Save
from moe_train.files import flush_to_disk
from moe_train.training.session import Session


class Saver:
    def __init__(
        self, session: Session, on_saved: Callable[[Path], None], is_awaited: bool
    ) -> None:
        """`is_awaited` says that a callback expects a checkpoint in the step that made it."""
        self._session, self._on_saved, self._is_awaited = session, on_saved, is_awaited
        self._pending: tuple[Save, set[int | None]] | None = None
        self._original = KeptOriginal.of(session.folder)
        self.frozen_files = FrozenFiles(session.engine.ranks.rank)

    def save(self, state: dict[str, Any], keep: set[int | None], is_last: bool) -> None:
        """Once it is whole, only the checkpoints of the steps in `keep` stay."""
        session, engine, config = self._session, self._session.engine, self._session.course.config
        if engine.ranks.is_first:
            flush_to_disk(session.folder.metrics)
        path = checkpoint_path(session.folder, session.step)
        tokenizer, original = session.corpus.tokenizer, self._original
        save = Save(
            path, session.step, engine, config, tokenizer, state, original, self.frozen_files
        )
        self._pending, wanted = (save, keep), config.checkpoint.background
        if wanted == "auto":
            is_frugal = config.model.quantize  # it gives up speed for memory already
            wanted = not (self._is_awaited or is_frugal) and save.suits_background()
        if wanted and not is_last:
            save.start()
        else:
            self.finish()

    def finish_if_written(self) -> None:
        if self._pending and not self._session.engine.ranks.max(self._pending[0].is_writing):
            self.finish()

    def finish(self) -> None:
        if self._pending:
            (save, keep), self._pending = self._pending, None
            save.finish()
            self._session.engine.ranks.on_first(lambda: prune(self._session.folder, keep))
            self._on_saved(save.folder)

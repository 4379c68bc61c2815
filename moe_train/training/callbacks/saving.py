"""Saves checkpoints. It runs last, so that it saves what the other callbacks did."""

from collections.abc import Callable
from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, prune
from moe_train.checkpoint.writing import save_checkpoint
from moe_train.files import flush_to_disk
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.session import Session


class Saving(Callback):
    name = "saving"

    def __init__(self, session: Session, trainer_state: Callable[[], dict[str, Any]]) -> None:
        super().__init__(session)
        self._trainer_state = trainer_state
        self._due = False

    def after_step(self, event: StepEvent) -> None:
        session, config = self.session, self.session.config
        self._due |= session.is_due(event.step, config.checkpoint.every)
        # A save waits out skipped steps, so that it never pushes out the last good one.
        if not (self._due and (event.result.applied or event.step == session.steps)):
            return
        self._due = False
        first = session.engine.ranks.is_first
        if first:
            flush_to_disk(session.folder.metrics)
        path = checkpoint_path(session.folder, event.step)
        tokenizer = session.corpus.tokenizer
        save_checkpoint(path, event.step, session.engine, config, tokenizer, self._trainer_state())
        if first:
            prune(session.folder, config.checkpoint.keep)

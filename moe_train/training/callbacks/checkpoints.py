"""Saves checkpoints. It runs last, so that it saves what the other callbacks did."""

import time
from collections.abc import Callable
from typing import Any

from moe_train.checkpoint.catalog import checkpoint_path, prune, saved_steps
from moe_train.checkpoint.writer import save_checkpoint
from moe_train.files import flush_to_disk
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.callbacks.dynamics import save_dynamics
from moe_train.training.session import Session


class Saving(Callback):
    name = "saving"

    def __init__(self, session: Session, trainer_state: Callable[[], dict[str, Any]]) -> None:
        super().__init__(session)
        self._trainer_state = trainer_state
        self._due, self._saved_at = False, time.monotonic()
        self._regular: list[int] = []  # the kept steps, but for one saved only as the best

    def before_step(self, step: int) -> None:
        session = self.session
        wanted = step == 1 and session.config.recovery.max_rollbacks  # to have one to go back to
        if wanted and not session.engine.ranks.on_first(lambda: saved_steps(session.folder)):
            self._regular = [0]
            self._save(0, keep={0})

    def after_step(self, event: StepEvent) -> None:
        session, settings = self.session, self.session.config.checkpoint
        self._due |= session.is_due(event.step, settings.every) or self._is_time()
        last = event.step == session.steps or session.stop_reason is not None
        # A save waits out skipped steps, so that it does not push out the last good one.
        regular = last or (self._due and event.result.applied)
        if regular:
            self._due, self._saved_at = False, time.monotonic()
            self._regular = [*self._regular, event.step][-settings.keep :]
        best = session.best_step if settings.keep_best else None
        if regular or best == event.step:
            self._save(event.step, keep={*self._regular, best})
        # After the checkpoint, which a probe that fails must not cost. A signal leaves no time.
        if regular and session.config.dynamics.enabled and not session.signalled:
            save_dynamics(session, event.step)

    def state(self) -> dict[str, Any]:
        return {"due": self._due, "regular": self._regular}

    def restore(self, state: dict[str, Any]) -> None:
        self._due, self._regular = state["due"], state["regular"]

    def summary(self) -> dict[str, str]:
        folder, best = self.session.folder, self.session.best_step
        steps = saved_steps(folder)
        rows = {"checkpoint": str(checkpoint_path(folder, steps[-1]))}
        if best in steps[:-1]:
            rows["best checkpoint"] = str(checkpoint_path(folder, best))
        return rows

    def _is_time(self) -> bool:
        minutes = self.session.config.checkpoint.every_minutes
        if minutes is None:
            return False
        return bool(self.session.engine.ranks.max(time.monotonic() - self._saved_at > 60 * minutes))

    def _save(self, step: int, keep: set[int | None]) -> None:
        session, ranks = self.session, self.session.engine.ranks
        if ranks.is_first:
            flush_to_disk(session.folder.metrics)
        path, tokenizer = checkpoint_path(session.folder, step), session.corpus.tokenizer
        save_checkpoint(
            path, step, session.engine, session.config, tokenizer, self._trainer_state()
        )
        ranks.on_first(lambda: prune(session.folder, keep))

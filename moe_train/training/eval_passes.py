"""Forward passes outside the training step: for validation, diagnostics and generation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from moe_train.config.fields import Precision
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.engines.engine import Engine
from moe_train.errors import UserError
from moe_train.models.hooks import notice
from moe_train.models.readout import body_of
from moe_train.records import Batch
from moe_train.training.precision import autocast

T = TypeVar("T")


class EvalPasses:
    """Runs an engine's model in evaluation mode, without gradients, in the step's precision.

    Sharded weights are gathered in each pass, so every rank must make the same ones.
    """

    def __init__(
        self, engine: Engine, precision: Precision | None, watchdog: Watchdog | None = None
    ) -> None:
        self.engine = engine
        self.precision = precision  # it changes when an fp32 warm-up ends
        self._watchdog = watchdog

    def observe(self, compute: Callable[[Batch], T], batch: Batch) -> T:
        """Return what `compute` gives for a batch, called as the model's forward pass."""
        self.note_progress()
        batch = batch.to(self.engine.ranks.device)
        with self.engine.evaluating():
            # DeepSpeed turns off an autocast that was entered outside its forward.
            return self.engine.forward(self.autocast()(compute), batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Prepare the model for code that calls it directly. Each call counts as progress."""
        body = body_of(self.engine.model)
        try:
            with (
                self.engine.evaluating(),
                self.autocast(),
                body.register_forward_pre_hook(notice(self.note_progress)),
            ):
                yield
        except UserError:  # which the run may survive, by a rollback
            self.engine.forget_direct_calls()
            raise
        self.engine.forget_direct_calls()

    def autocast(self) -> torch.autocast:
        return autocast(self.precision, self.engine.dtype, self.engine.ranks.device)

    def note_progress(self) -> None:
        """Tell the watchdog that this rank has not stalled."""
        if self._watchdog:
            self._watchdog.beat()

"""The parts of a run in progress, as the trainer and its callbacks share them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from moe_train.analysis.tasks import Tasks
from moe_train.config.batching import Batching
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.data.corpus import Corpus
from moe_train.data.sampler import Sampler
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.engines.engine import Engine
from moe_train.objectives import make_objective
from moe_train.objectives.objective import Objective
from moe_train.records import Batch
from moe_train.tracking.console import Console
from moe_train.tracking.metrics_log import MetricsLog
from moe_train.tracking.status import Rollback, Status
from moe_train.training.precision import autocast, precision_at

T = TypeVar("T")


@dataclass
class Session:
    config: Config
    batching: Batching
    steps: int
    folder: RunFolder
    corpus: Corpus
    sampler: Sampler
    tasks: Tasks | None
    engine: Engine
    flops_per_token: int
    watchdog: Watchdog
    console: Console
    metrics_log: MetricsLog | None  # on the first rank
    status: Status
    probed: list[str]  # the modules whose dynamics are saved
    latest: dict[str, float] = field(default_factory=dict)  # each metric's last value
    best_step: int | None = None  # with the lowest validation loss
    stop_reason: str | None = None  # set it, on all ranks, to make this step the last
    signalled: int = 0  # the number of a signal that stops the run
    rollback: Rollback | None = None  # set it, on all ranks, to go back instead of on

    @property
    def objective(self) -> Objective:
        """As it is outside a training step."""
        return make_objective(self.config, self.engine.model.config)

    def save_status(self) -> None:
        if self.engine.ranks.is_first:
            self.status.save(self.folder)

    def is_logged(self, step: int) -> bool:
        return step <= self.config.log.diag_steps or self.is_due(step, self.config.log.every)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.latest |= metrics
        if self.metrics_log:
            self.metrics_log.write(step, metrics)

    def is_due(self, step: int, every: int) -> bool:
        """Every so many steps, unless that is 0, and always at the last."""
        return step == self.steps or (every > 0 and step % every == 0)

    def observe(self, step: int, compute: Callable[[Batch], T], batch: Batch) -> T:
        """One forward pass, in which every rank must take part."""
        self.watchdog.beat()
        with self.engine.evaluating():  # DeepSpeed turns off an autocast from outside its forward
            return self.engine.forward(
                self.autocast_for(step)(compute), batch.to(self.engine.ranks.device)
            )

    def autocast_for(self, step: int) -> torch.autocast:
        precision = precision_at(self.config.train, step)
        return autocast(precision, self.engine.dtype, self.engine.ranks.device)

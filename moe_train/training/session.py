"""The parts of a run in progress, which the trainer wires together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from moe_train.config.batching import Batching
from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.data.corpus import Corpus
from moe_train.data.sampler import Sampler
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.engines.engine import Engine
from moe_train.models.readout import body_of
from moe_train.models.rope import allow_length, set_rope_theta
from moe_train.objectives.objective import Objective
from moe_train.records import Batch
from moe_train.tracking.console import Console
from moe_train.tracking.metrics_log import MetricsLog
from moe_train.tracking.status import Rollback, Status
from moe_train.training.batches import Course
from moe_train.training.precision import autocast, precision_at

T = TypeVar("T")


@dataclass
class Session:
    course: Course
    steps: int
    folder: RunFolder
    corpus: Corpus
    objective: Objective
    engine: Engine
    watchdog: Watchdog
    console: Console
    metrics_log: MetricsLog | None  # on the first rank
    status: Status
    probed: list[str]  # the modules whose dynamics are saved
    flops_per_token: dict[int, int]  # by the length of a sequence
    step: int = 0
    seconds: float = 0.0  # that it took
    latest: dict[str, float] = field(default_factory=dict)  # each metric's last value
    stop_reason: str | None = None  # set it, on all ranks, to make this step the last
    signalled: int = 0  # the number of a signal that stops the run
    rollback: Rollback | None = None  # set it, on all ranks, to go back instead of on

    @property
    def config(self) -> Config:
        """As it holds in this step. The whole is the course's."""
        return self.course.at(self.step).config

    @property
    def batching(self) -> Batching:
        return self.course.at(self.step).batching

    @property
    def sampler(self) -> Sampler:
        return self.course.at(self.step).sampler

    def go_to(self, step: int) -> None:
        """And to its stage."""
        self.step = step
        config, model = self.config, self.engine.model
        if config is not self.objective.config and (stages := self.course.config.stages):
            self.objective.config = config
            allow_length(model, config.data.seq_len)
            if any(stage.rope_theta for stage in stages):
                set_rope_theta(model, config.model.rope_theta)

    def save_status(self) -> None:
        if self.engine.ranks.is_first:
            self.status.save(self.folder)

    def log(self, metrics: dict[str, float]) -> None:
        self.latest |= metrics
        if self.metrics_log:
            self.metrics_log.write(self.step, metrics)

    def observe(self, compute: Callable[[Batch], T], batch: Batch) -> T:
        """One forward pass, in which every rank must take part."""
        self.watchdog.beat()
        with self.engine.evaluating():  # DeepSpeed turns off an autocast from outside its forward
            return self.engine.forward(self.autocast()(compute), batch.to(self.engine.ranks.device))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For code that calls the model itself. Each call counts as progress."""
        with (
            self.engine.evaluating(),
            self.autocast(),
            body_of(self.engine.model).register_forward_pre_hook(lambda *_: self.watchdog.beat()),
        ):
            yield

    def autocast(self) -> torch.autocast:
        precision = precision_at(self.config.train, max(1, self.step))
        return autocast(precision, self.engine.dtype, self.engine.ranks.device)

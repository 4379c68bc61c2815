"""The training loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch

from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.schema import Config
from moe_train.data.prefetch import prefetched
from moe_train.engines.engine import Engine
from moe_train.objectives import make_objective
from moe_train.optim.schedules import learning_rate
from moe_train.records import Batch
from moe_train.seeds import derive_seed
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.callbacks.alarms import Alarms
from moe_train.training.callbacks.benchmarks import Benchmarks
from moe_train.training.callbacks.checkpoints import Saving
from moe_train.training.callbacks.diagnosis import Diagnosis
from moe_train.training.callbacks.evaluation import Evaluation
from moe_train.training.callbacks.profiler import Profiling
from moe_train.training.callbacks.progress import Progress
from moe_train.training.callbacks.skips import SkipGuard
from moe_train.training.precision import LossScale, precision_at
from moe_train.training.run_dir.rollback import roll_back
from moe_train.training.session import Session
from moe_train.training.signals import StopRequest
from moe_train.training.step import StepSettings, run_step


class Trainer:
    def __init__(
        self, session: Session, extra: Sequence[Callable[[Session], Callback]] = ()
    ) -> None:
        self.session, self._extra = session, extra
        self.step = 0
        self.loss_scale = LossScale()
        self.callbacks = self._new_callbacks()

    def _new_callbacks(self) -> list[Callback]:
        kinds = Progress, Diagnosis, Alarms, SkipGuard, Evaluation, Benchmarks, Profiling
        return [
            *(make(self.session) for make in (*kinds, *self._extra)),
            Saving(self.session, self.state),
        ]

    def run(self) -> int:
        """Train until the run is finished and return 0, or until a signal and return its number."""
        session, request = self.session, StopRequest()
        with request.listening(), session.console.training(self.step, session.steps):
            self._train(request)
            while session.rollback:
                self.restore(roll_back(session))
                self._train(request)
        return session.signalled if self.step < session.steps else 0

    def _train(self, request: StopRequest) -> None:
        session, ranks = self.session, self.session.engine.ranks
        batches = prefetched(session.sampler, self.step + 1, ranks.rank, ranks.device)
        while self.step < session.steps and session.stop_reason is None:
            self.step += 1
            for callback in self.callbacks:
                callback.before_step(self.step)
            event = self._take_step(batches)
            # One rank's signal stops them all, after the same step.
            session.signalled = ranks.max(request.signal)
            if session.signalled:
                session.stop_reason = "a signal"
            for callback in self.callbacks:
                session.watchdog.beat()
                callback.after_step(event)
                if session.rollback:
                    return

    def _take_step(self, batches: Iterator[list[Batch]]) -> StepEvent:
        session, rank = self.session, self.session.engine.ranks.rank
        session.watchdog.beat()
        started = time.perf_counter()
        # For dropout. Seeded by the step, it leaves no generator state to save.
        torch.manual_seed(derive_seed(session.config.run.seed, "step", self.step, rank))
        settings = step_settings(
            session.config, self.step, session.steps, session.engine, self.loss_scale
        )
        result = run_step(session.engine, next(batches), settings)
        return StepEvent(self.step, result, time.perf_counter() - started)

    def state(self) -> dict[str, Any]:
        engine = self.session.engine
        if engine.dtype == torch.float16:
            self.loss_scale = LossScale(engine.gradient_scale)
        return {
            "corpus": self.session.corpus.fingerprint(),
            "metrics": self.session.latest,
            "loss_scale": asdict(self.loss_scale),
            "callbacks": {callback.name: callback.state() for callback in self.callbacks},
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        session, state = self.session, checkpoint.manifest.state
        checkpoint.restore_weights(session.engine)
        checkpoint.restore_optimizer(session.engine)
        self.step, self.loss_scale = checkpoint.manifest.step, LossScale(**state["loss_scale"])
        session.latest, session.best_step = checkpoint.metrics(), None
        self.callbacks = self._new_callbacks()
        if self.session.engine.dtype == torch.float16:
            self.session.engine.restore_gradient_scale(self.loss_scale.scale)
        for callback in self.callbacks:
            if callback.name in state["callbacks"]:
                callback.restore(state["callbacks"][callback.name])
        session.save_status()


def step_settings(
    config: Config, step: int, steps: int, engine: Engine, loss_scale: LossScale
) -> StepSettings:
    precision = precision_at(config.train, step)
    # With fp16 weights, the scaling is DeepSpeed's.
    scaled = precision == "fp16" and engine.dtype == torch.float32
    return StepSettings(
        objective=make_objective(config, engine.model.config, step, steps),
        balance=config.balance,
        lr=learning_rate(config.optim, step, steps),
        clip=config.train.clip,
        component_clip=config.train.component_clip,
        precision=precision,
        loss_scale=loss_scale if scaled else None,
    )

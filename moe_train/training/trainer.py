"""The training loop."""

import math
import time
from dataclasses import asdict
from typing import Any

import torch

from moe_train.objectives import OBJECTIVES
from moe_train.seeds import derive_seed
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.callbacks.diagnosis import Diagnosis
from moe_train.training.callbacks.evaluation import Evaluation
from moe_train.training.callbacks.progress import Progress
from moe_train.training.callbacks.saving import Saving
from moe_train.training.callbacks.skips import SkipGuard
from moe_train.training.precision import LossScale
from moe_train.training.schedules import learning_rate
from moe_train.training.session import Session
from moe_train.training.step import StepSettings, run_step


class Trainer:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.step = 0
        self.loss_scale = LossScale()
        self.callbacks: list[Callback] = [
            Progress(session),
            Diagnosis(session),
            SkipGuard(session),
            Evaluation(session),
            Saving(session, self.state),
        ]

    def run(self) -> None:
        session, rank = self.session, self.session.engine.ranks.rank
        with session.console.training(self.step, session.steps):
            while self.step < session.steps:
                self.step += 1
                started = time.perf_counter()
                # For dropout. Seeded by the step, it leaves no generator state to save.
                torch.manual_seed(derive_seed(session.config.run.seed, "step", self.step, rank))
                batches = session.sampler.micro_batches(self.step, rank)
                result = run_step(session.engine, batches, self._settings())
                event = StepEvent(self.step, result, time.perf_counter() - started)
                for callback in self.callbacks:
                    callback.after_step(event)

    def state(self) -> dict[str, Any]:
        return {
            "corpus": self.session.corpus.fingerprint(),
            "metrics": self.session.latest,
            "loss_scale": asdict(self.loss_scale),
            "callbacks": {callback.name: callback.state() for callback in self.callbacks},
        }

    def restore(self, step: int, state: dict[str, Any]) -> None:
        self.step, self.loss_scale = step, LossScale(**state["loss_scale"])
        # JSON has kept a value that was not finite as null.
        self.session.latest = {k: math.nan if v is None else v for k, v in state["metrics"].items()}
        for callback in self.callbacks:
            if callback.name in state["callbacks"]:
                callback.restore(state["callbacks"][callback.name])

    def _settings(self) -> StepSettings:
        session, config = self.session, self.session.config
        precision = session.precision(self.step)
        # With fp16 weights, the scaling is DeepSpeed's.
        scaled = precision == "fp16" and session.engine.dtype == torch.float32
        return StepSettings(
            objective=OBJECTIVES[config.objective.name],
            balance=config.balance,
            lr=learning_rate(config.optim, self.step, session.steps),
            clip=config.train.clip,
            component_clip=config.train.component_clip,
            precision=precision,
            loss_scale=self.loss_scale if scaled else None,
        )

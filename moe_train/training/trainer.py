"""The training loop."""

import copy
import json
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch

from moe_train.analysis.tasks import Tasks
from moe_train.checkpoint.lineage import LINEAGE, first_lineage, lineage_of
from moe_train.checkpoint.reader import Checkpoint
from moe_train.data.packing import pack
from moe_train.data.prefetch import prefetched
from moe_train.diagnostics.alarms import Watch
from moe_train.diagnostics.remedies import Routers
from moe_train.errors import UserError
from moe_train.models.architectures import architecture_of
from moe_train.objectives.comparing import Comparing
from moe_train.objectives.objective import outcome_of
from moe_train.objectives.roles import Likelihood
from moe_train.records import Batch, StepResult
from moe_train.seeds import derive_seed
from moe_train.training.callbacks.alarms import Alarms
from moe_train.training.callbacks.benchmarks import Benchmarks
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.callbacks.checkpoints import Saving
from moe_train.training.callbacks.diagnosis import Diagnosis, inspect_step
from moe_train.training.callbacks.drift import RoutingDrift
from moe_train.training.callbacks.evaluation import Evaluation
from moe_train.training.callbacks.frozen_model import FROZEN_MODEL, SameFrozenModel
from moe_train.training.callbacks.objective_check import ObjectiveCheck
from moe_train.training.callbacks.profiler import Profiling
from moe_train.training.callbacks.progress import Progress, peak_flops_of
from moe_train.training.callbacks.skips import SkipGuard
from moe_train.training.callbacks.stages import Stages
from moe_train.training.dynamics import save_dynamics
from moe_train.training.precision import LossScale
from moe_train.training.run_dir.rollback import plan_rollback, roll_back
from moe_train.training.run_dir.saver import Saver
from moe_train.training.session import Session
from moe_train.training.signals import StopRequest
from moe_train.training.step import run_step, step_settings
from moe_train.training.validation import baseline_metrics, validation_metrics


class _UsersRun(Run):
    """Notes whether a user's callback has had the model, whose frozen weights it could change."""

    has_lent_model = False

    def model(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        self.has_lent_model = True
        return super().model()


class Trainer:
    def __init__(
        self, session: Session, tasks: Tasks | None, others: Mapping[str, Callback]
    ) -> None:
        """`others` are callbacks from outside, by the names of their state in a checkpoint."""
        self.session, self.run = session, Run(session)
        self._others = {name: _UsersRun(session) for name in others}  # each with its own config
        self.loss_scale = LossScale()
        config, objective, ranks = session.config, session.objective, session.engine.ranks
        layers = [layer.config for layer in session.engine.anatomy.layers]
        routers = Routers.of(session.engine, _has_trained_routers(session), config.balance)
        watch = Watch(config.alarms, layers, config.model.paths, objective, routers)
        self._drift = RoutingDrift(routers.pretrained)
        flops = peak_flops_of(config, ranks)

        def peak() -> float:
            return flops / session.flops_per_token[session.config.data.seq_len]

        self._evaluation = evaluation = Evaluation(self._validate, list(session.corpus.val))
        recover, probe = self._recover, partial(save_dynamics, session)
        has_perplexity = isinstance(objective, Likelihood)
        is_awaited = any(type(own).on_save is not Callback.on_save for own in others.values())
        self._saver = Saver(session, partial(self._tell, "on_save"), is_awaited)
        self.saving = Saving(self._save, probe, lambda: evaluation.best_step, ranks)
        self.callbacks = {
            "stages": Stages(watch.forget_losses, evaluation.forget_best),
            "progress": Progress(session.console, ranks.device, peak, has_perplexity),
            "diagnosis": Diagnosis(partial(inspect_step, session)),
            "alarms": Alarms(watch, session.status, session.save_status, recover),
            "skips": SkipGuard(),
            **others,
            "drift": self._drift,
            "evaluation": evaluation,
            "benchmarks": Benchmarks(
                tasks, ranks.device, session.batching.micro_batch_size, session.corpus.has_chats
            ),
            "profiling": Profiling(),
            "saving": self.saving,
        }
        if not config.objective.is_built_in:
            sample = pack([session.sampler.row(draw) for draw in range(2)], config.data.seq_len)
            outcome = partial(session.observe, partial(outcome_of, objective, session.engine.model))
            self.callbacks = {"check": ObjectiveCheck(objective, sample, outcome), **self.callbacks}
        if isinstance(objective, Comparing):
            self.callbacks[FROZEN_MODEL] = SameFrozenModel(objective.identity)
        self._lineage = first_lineage(config.run.init_from)
        self._first_states = self._callback_states()

    def train(self) -> int:
        """Until the run is finished and return 0, or until a signal and return its number."""
        session, request = self.session, StopRequest()
        with request.listening(), session.console.training(session.step, session.steps):
            self._tell("on_start")
            try:
                self._loop(request)
                while session.rollback:
                    self.restore(roll_back(session))
                    self._loop(request)
            finally:
                if session.engine.ranks.size == 1:  # other ranks may not have met the error
                    self._saver.finish()
            self._tell("on_end")
        return session.signalled if session.step < session.steps else 0

    def _loop(self, request: StopRequest) -> None:
        session, ranks = self.session, self.session.engine.ranks
        load = session.course.micro_batches
        for batches in prefetched(load, session.step + 1, ranks.rank, ranks.device):
            session.go_to(session.step + 1)
            self._tell("before_step")
            result = self._step(batches)
            # One rank's signal stops them all, after the same step.
            session.signalled = ranks.max(request.signal)
            if session.signalled:
                session.stop_reason = "a signal"
            self._tell("on_step", result)
            if session.rollback or session.step == session.steps or self.run.stopping:
                self._saver.finish()
                return
            self._saver.finish_if_written()

    def _step(self, batches: Callable[[], list[Batch]]) -> StepResult:
        session, engine, started = self.session, self.session.engine, time.perf_counter()
        moment = session.step, session.steps
        # For dropout. Seeded by the step, it leaves no generator state to save.
        seed = derive_seed(session.config.run.seed, "step", session.step, engine.ranks.rank)
        torch.manual_seed(seed)
        settings = step_settings(session.config, *moment, engine, self.loss_scale)
        with session.objective.at(*moment):
            result = run_step(engine, session.objective, batches(), settings)
        session.seconds = time.perf_counter() - started
        return result

    def _tell(self, event: str, *news: object) -> None:
        session, ranks = self.session, self.session.engine.ranks
        for name, callback in self.callbacks.items():
            session.watchdog.beat()
            getattr(callback, event)(self._others.get(name, self.run), *news)
            if name in self._others and ranks.max(self.run.stopping):  # perhaps on one rank only
                reasons = ranks.on_each(lambda: session.stop_reason)
                session.stop_reason = next(reason for reason in reasons if reason is not None)
            if session.rollback:
                return

    def _recover(self, first_bad: int, cause: str) -> None:
        self._saver.finish()  # which may be the one to go back to
        plan_rollback(self.session, first_bad, cause)

    def _validate(self) -> dict[str, float]:
        session, engine = self.session, self.session.engine
        if session.signalled and not self.run.is_due(session.config.eval.every):
            return {}
        arguments = session.objective, session.corpus.val, session.batching, engine.ranks
        drift = partial(self._drift.measure, session.step)
        metrics = validation_metrics(
            session.observe, engine.model, *arguments, drift, engine.own_part
        )
        metrics |= self._baselines
        session.log(metrics)
        if session.step:  # a callback that stops or prunes on it would judge an untrained run
            self._tell("on_evaluation", dict(metrics))
        return metrics

    @cached_property
    def _baselines(self) -> dict[str, float]:
        corpus = self.session.corpus
        return baseline_metrics(self.session.objective, corpus.train.values(), corpus.val.values())

    def _save(self, keep: set[int | None]) -> None:
        self._saver.finish()
        session, engine = self.session, self.session.engine
        if engine.dtype == torch.float16:
            self.loss_scale = LossScale(engine.gradient_scale)
        if any(run.has_lent_model for run in self._others.values()):
            self._saver.frozen_files.forget_weights()
        state = {
            "has_chats": session.corpus.has_chats,
            "corpus": session.corpus.fingerprint(),
            "sources": [store.info.sha256 for store in session.corpus.train.values()],
            "reading": session.corpus.reading,
            LINEAGE: self._lineage,
            "metrics": dict(session.latest),
            "loss_scale": asdict(self.loss_scale),
            "callbacks": self._callback_states(),
        }
        self._saver.save(state, keep, is_last=session.step == session.steps or self.run.stopping)

    def _callback_states(self) -> dict[str, Any]:
        states = {}
        for name, callback in self.callbacks.items():
            state = callback.state()
            try:
                states[name] = json.loads(json.dumps(state))
            except TypeError as error:
                raise UserError(
                    f"the state of the callback {name} must be JSON: {error}"
                ) from error
        return states

    def restore(self, checkpoint: Checkpoint) -> None:
        session, state = self.session, checkpoint.manifest.state
        checkpoint.restore_weights(session.engine)
        checkpoint.restore_optimizer(session.engine)
        session.go_to(checkpoint.manifest.step)
        session.latest = checkpoint.metrics()
        self._lineage = sorted(lineage_of(checkpoint.folder))
        self.loss_scale = LossScale(**state["loss_scale"])
        if session.engine.dtype == torch.float16:
            session.engine.restore_gradient_scale(self.loss_scale.scale)
        states = copy.deepcopy(self._first_states) | state["callbacks"]
        for name, callback in self.callbacks.items():
            callback.restore(states[name])
        if state["corpus"] != session.corpus.fingerprint():  # it has other validation data
            self._evaluation.restore({"stale": 0})
            self._drift.restore({"start": None})
        session.save_status()


def _has_trained_routers(session: Session) -> bool:
    """A pretrained model on our own backbone has been upcycled, and its routers are new."""
    config, is_ours = session.config, architecture_of(session.engine.model.config).is_ours
    return bool(config.run.init_from or (config.model.pretrained and not is_ours))

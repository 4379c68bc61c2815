"""The training loop."""

import copy
import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from moe_train.checkpoint.catalog import checkpoint_path
from moe_train.checkpoint.reader import Checkpoint
from moe_train.config.workload import Workload
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.engines.engine import Engine
from moe_train.errors import UserError
from moe_train.loading.materialization import fill_engine
from moe_train.loading.run_source import RunSource
from moe_train.models.rope import allow_length, set_rope_theta
from moe_train.objectives.comparing import Comparing
from moe_train.objectives.objective import Objective
from moe_train.records import StepResult
from moe_train.sampling.draws import LogitsNotFinite
from moe_train.sampling.rewards.quiz import Quiz
from moe_train.seeds import derive_seed
from moe_train.tracking.console import Console
from moe_train.tracking.metrics_log import MetricsLog
from moe_train.tracking.status import Rollback, Status
from moe_train.training.batch_source import BatchFailure, BatchSource
from moe_train.training.batches import in_stage, stage_start
from moe_train.training.callbacks.accuracy import Accuracy
from moe_train.training.callbacks.alarms import Alarms, Fault
from moe_train.training.callbacks.benchmarks import Benchmarks
from moe_train.training.callbacks.callback import Callback, Run, UserRun, listens_for_saves
from moe_train.training.callbacks.diagnosis import Diagnosis
from moe_train.training.callbacks.drift import RoutingDrift
from moe_train.training.callbacks.evaluation import Evaluation
from moe_train.training.callbacks.objective_check import ObjectiveCheck
from moe_train.training.callbacks.profiler import Profiling
from moe_train.training.callbacks.progress import Progress
from moe_train.training.callbacks.save_schedule import SaveSchedule
from moe_train.training.callbacks.skips import SkipGuard
from moe_train.training.dynamics import DynamicsRecorder
from moe_train.training.eval_passes import EvalPasses
from moe_train.training.plan import RunPlan
from moe_train.training.precision import LossScale, precision_at
from moe_train.training.reference import REFERENCE, PinRecord
from moe_train.training.run_dir.original import OriginalKeeper
from moe_train.training.run_dir.resume import open_checked
from moe_train.training.run_dir.rollback import announce_rollback, plan_rollback, rewind_folder
from moe_train.training.run_dir.saver import Saver
from moe_train.training.signals import StopRequest
from moe_train.training.step import loss_scale_state, restore_loss_scale, run_step, step_settings


class Trainer:
    """Takes a run through its steps. Every rank has one, and makes the same calls of it.

    Nothing is written to the run's folder before `train`.
    """

    def __init__(
        self,
        plan: RunPlan,
        *,
        probed: list[str],
        flops_per_token: Mapping[int, int],
        rollbacks: Sequence[Rollback],
        engine: Engine,
        original: OriginalKeeper,
        objective: Objective,
        quiz: Quiz | None,
        batches: BatchSource,
        callbacks: Mapping[str, Callback],
        console: Console,
        watchdog: Watchdog,
    ) -> None:
        """Wire a run's parts together, at step 0.

        Args:
            probed: the modules whose dynamics are saved.
            flops_per_token: by the sequence length of each stage.
            rollbacks: that the run has made before, whose sequences stay skipped.
            engine: with its initial weights, unless `restore` is to follow.
            quiz: the rows and the reward of `eval.reward`.
            callbacks: the user's, by the names of their state in a checkpoint.
        """
        config = plan.config
        self.plan = plan
        self.steps = plan.steps
        self.engine = engine
        self.ranks = engine.ranks
        self.objective = objective
        self.batches = batches
        self.console = console
        self.passes = EvalPasses(engine, precision_at(config.train, 1), watchdog)
        self._stages = plan.workload.stages()

        self.step = 0
        self.seconds = 0.0  # that the last step took
        self.metrics: dict[str, float] = {}  # each one's last value
        self.stop_reason: str | None = None  # if set, this step is the last
        self._signal = 0  # the number of a signal that stops the run
        self._loss_scale = LossScale()
        self._metrics_log: MetricsLog | None = None  # on the first rank, once training starts
        first_flops = flops_per_token[self.stage.config.data.seq_len]
        self.status = Status(
            steps=plan.steps, flops_per_token=first_flops, rollbacks=list(rollbacks)
        )
        for rollback in rollbacks:
            batches.skip(rollback)

        self.run = Run(self)
        self._user_runs = {name: UserRun(self) for name in callbacks}
        self._alarms = Alarms(config, engine, objective, self.status)
        drift = RoutingDrift(self._alarms.has_pretrained_routers)
        self._evaluation = Evaluation(self.passes, objective, plan.corpus, drift)
        self._accuracy = Accuracy(self.passes, quiz, is_loss=bool(config.objective.reward))
        self._benchmarks = Benchmarks(plan.tasks, self.stage.batching, plan.corpus.has_chats)
        self._schedule = SaveSchedule(self._evaluation, self.ranks)
        is_awaited = listens_for_saves(callbacks.values())
        self._saver = Saver(plan, engine, original, self.passes.note_progress, is_awaited)
        self._dynamics = DynamicsRecorder(plan, objective, batches, self.passes, probed)

        # The names are those of their state in a checkpoint. Monitors see a step that is rolled
        # back, and listeners only one that stands.
        self._monitors: dict[str, Callback] = {
            "check": ObjectiveCheck(self.passes, objective, batches),
            "progress": Progress(config, console, self.ranks, objective, flops_per_token),
            "diagnosis": Diagnosis(self.passes, objective, batches),
            "alarms": self._alarms,
        }
        self._listeners: dict[str, Callback] = {
            "skips": SkipGuard(),
            **callbacks,
            "drift": drift,
            "evaluation": self._evaluation,
            "accuracy": self._accuracy,
            "benchmarks": self._benchmarks,
            "profiling": Profiling(),
            "saving": self._schedule,
        }
        if isinstance(objective, Comparing):
            self._listeners[REFERENCE] = PinRecord(objective.pin)
        self.callbacks = self._monitors | self._listeners
        self._stateful: dict[str, Callback | BatchSource] = {**self.callbacks, "batches": batches}
        # The pin has nothing to go back to, and its checksums are not to hold up the first step.
        others = [name for name in self._stateful if name != REFERENCE]
        self._initial_states = self._states(others)
        self._initial_states[REFERENCE] = {}

    @property
    def stage(self) -> Workload:
        """The config and the batching as they hold in this step."""
        return in_stage(self._stages, self.step)

    def train(self) -> int:
        """Train until the run is finished and return 0, or until a signal and return its number."""
        request = StopRequest()
        with request.listening(), self.console.training(self.step, self.steps):
            self._start()
            try:
                self._loop(request)
            finally:
                self.batches.close()
                if self.ranks.size == 1:  # other ranks may not have met the error
                    self._finish_save()
            self._notify("on_end")
        return self._signal if self.step < self.steps else 0

    def _start(self) -> None:
        self._go_to(self.step)
        if self.ranks.is_first:
            self._metrics_log = MetricsLog(self.plan.folder.metrics)
        self._save_status()
        self._saver.take_up_original()
        self._notify("on_start")
        if self._evaluation.is_due_at_start(self.run) or self._accuracy.owes_loss:
            self._evaluate()
        elif self._accuracy.is_due_at_start and (metrics := self._accuracy.measure(self.run)):
            self.log(metrics)
        self._accuracy.raise_failure(self.run)
        if self._schedule.plan_first_save(self.run):
            self._save()

    def _loop(self, request: StopRequest) -> None:
        while True:
            self._go_to(self.step + 1)
            self._notify("before_step")
            try:
                result = self._take_step()
            except BatchFailure as failure:
                self._stop_before_step(failure)
            except LogitsNotFinite:
                first_update = self.step - self.plan.config.objective.updates  # on the last batch
                if self._roll_back(Fault(first_update, "logits that were not finite")):
                    continue
                raise
            self._agree_on_signal(request)
            self._saver.take_up_original()

            self._notify("on_step", result, among=self._monitors)
            if self._alarms.fault and self._roll_back(self._alarms.fault):
                continue
            self._notify("on_step", result, among=self._listeners)

            if self._evaluation.is_due(self.run, is_hurried=bool(self._signal)):
                self._evaluate()
            if self._benchmarks.is_due(self.run):
                self._benchmarks.evaluate(self.run)

            is_regular_save = self._schedule.plan_save(self.run, result)
            is_saved = is_regular_save or self._schedule.best_step == self.step
            if is_saved:
                self._save()
            # A probe that fails must not cost the checkpoint, and a signal leaves no time for one.
            if is_regular_save and self.stage.config.dynamics.enabled and not self._signal:
                self._dynamics.save(self.step, self.stage)

            if self._is_last_step:
                self._finish_save()
                self._accuracy.raise_failure(self.run)
                return
            if is_saved:
                self._saver.check_room_after(self.step)
            if self._saver.is_written():
                self._finish_save()

    @property
    def _is_last_step(self) -> bool:
        return self.step == self.steps or self.stop_reason is not None

    def _go_to(self, step: int) -> None:
        """Move to a step, and give the objective and the model the settings of its stage."""
        self.step = step
        config = self.stage.config
        self.passes.precision = precision_at(config.train, max(1, step))
        is_new_stage = config is not self.objective.config
        self.objective.config = config
        stages = self.plan.config.stages
        if stages and is_new_stage:
            allow_length(self.engine.model, config.data.seq_len)
            if any(stage.rope_theta for stage in stages):
                set_rope_theta(self.engine.model, config.model.rope_theta)

    def _take_step(self) -> StepResult:
        started = time.perf_counter()
        config = self.stage.config
        settings = step_settings(config, self.step, self.steps, self.engine, self._loss_scale)
        with self.objective.at(self.step, self.steps):
            batches = self.batches.micro_batches(self.run)
            # For dropout. Seeded by the step, it leaves no generator state to save.
            torch.manual_seed(derive_seed(config.run.seed, "step", self.step, self.ranks.rank))
            result = run_step(self.engine, self.objective, batches, settings)
        of_batch = self.batches.after_step(self.run, self.objective)
        self.seconds = time.perf_counter() - started
        return result._replace(figures=result.figures | of_batch)

    def _stop_before_step(self, failure: BatchFailure) -> NoReturn:
        """Save the last step that was taken, and raise the error that prevents the next."""
        self._go_to(self.step - 1)
        if self.step == 0:
            raise failure
        self._finish_save()
        if self._schedule.plan_last_save(self.run):
            self._save()
            self._finish_save()
        raise UserError(
            f"{failure}. Step {self.step} is saved, and once that is mended the same command "
            "resumes"
        ) from failure

    def _agree_on_signal(self, request: StopRequest) -> None:
        """Let one rank's signal stop them all, after the same step."""
        self._signal = self.ranks.max(request.signal)
        if self._signal:
            self.stop_reason = "a signal"

    def _evaluate(self) -> None:
        metrics = self._evaluation.measure(self.step, self.stage.batching)
        has_diverged = not math.isfinite(metrics.get("val/loss", 0))
        # A signal leaves no time to generate, and a model that has diverged cannot.
        if (self._signal and self.step < self.steps) or has_diverged:
            self._accuracy.postpone()
        else:
            metrics |= self._accuracy.measure(self.run)
        if not metrics:  # the reward is all that this run validates on
            return
        self.log(metrics)
        if self.step > 0:  # a callback that stops or prunes on it would judge an untrained run
            self._notify("on_evaluation", dict(metrics))
        self._evaluation.record(self.run, metrics)

    def _save(self) -> None:
        """Begin this step's checkpoint, and finish it unless it is written in the background."""
        self._finish_save()
        state = {
            "metrics": dict(self.metrics),
            "loss_scale": loss_scale_state(self._loss_scale, self.engine),
            "callbacks": self._states(self._stateful),
        }
        batch = self.batches.tensors(self.run)
        self._saver.begin(self.step, state, batch, keep=self._schedule.steps_to_keep())
        if not self._is_last_step and self._saver.suits_background():
            self._saver.write_in_background()
        else:
            self._finish_save()

    def _finish_save(self) -> None:
        checkpoint = self._saver.finish()
        if checkpoint:
            self._notify("on_save", checkpoint)

    def _roll_back(self, fault: Fault) -> bool:
        """Go back to a checkpoint from before the fault, if the config allows. Say if it did."""
        self._finish_save()  # it may be the one to go back to
        first_in_stage = stage_start(self._stages, self.step)
        rollback = plan_rollback(
            self.run, fault, self.status, self.batches, self.ranks, first_in_stage
        )
        if rollback is None:
            return False
        checkpoint = open_checked(self.ranks, checkpoint_path(self.plan.folder, rollback.to_step))
        announce_rollback(self.run, rollback)
        self.ranks.on_first(lambda: rewind_folder(self.plan.folder, rollback.to_step))
        self.status.rollbacks.append(rollback)
        self.batches.skip(rollback)
        self.restore(checkpoint)
        self._save_status()
        return True

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up a checkpoint's weights, optimizer and step, and the state of every part."""
        state = checkpoint.manifest.state
        beat = self.passes.note_progress
        fill_engine(self.engine, RunSource(checkpoint).with_heads(), self.plan.config, beat)
        checkpoint.restore_optimizer(self.engine, beat)
        self._go_to(checkpoint.manifest.step)
        self.metrics = checkpoint.metrics()
        self._loss_scale = restore_loss_scale(state["loss_scale"], self.engine)
        # A callback that was added since the checkpoint starts afresh.
        states = copy.deepcopy(self._initial_states) | state["callbacks"]
        for name, part in self._stateful.items():
            part.restore(states[name])
        self.batches.restore_tensors(self.run, checkpoint.batch())
        has_other_data = state["corpus"] != self.plan.corpus.fingerprint()
        earlier = checkpoint.config()
        if has_other_data or earlier.loss_settings != self.plan.config.loss_settings:
            self._evaluation.forget_results()
        if has_other_data or earlier.reward_settings != self.plan.config.reward_settings:
            self._accuracy.forget_results()

    def keep_checkpoint(self, step: int) -> None:
        """Never delete that step's checkpoint."""
        self._schedule.keep(step)

    def prepare_to_lend(self) -> None:
        """Make sure that checkpoints get whatever a callback does to the frozen weights."""
        self._saver.prepare_to_lend()

    def log(self, metrics: Mapping[str, float]) -> None:
        self.metrics.update(metrics)
        if self._metrics_log:
            self._metrics_log.write(self.step, metrics)

    def _save_status(self) -> None:
        if self.ranks.is_first:
            self.status.save(self.plan.folder)

    def _notify(self, event: str, *arguments: object, among: Iterable[str] | None = None) -> None:
        """Call one method of each callback in turn, or of those that `among` names."""
        for name in self.callbacks if among is None else among:
            self.passes.note_progress()
            method = getattr(self.callbacks[name], event)
            method(self._user_runs.get(name, self.run), *arguments)
            if name in self._user_runs:
                self._agree_on_stop()

    def _agree_on_stop(self) -> None:
        """Stop all ranks if a user's callback has stopped any of them."""
        if self.ranks.max(self.stop_reason is not None):
            reasons = self.ranks.on_each(lambda: self.stop_reason)
            self.stop_reason = next(reason for reason in reasons if reason is not None)

    def _states(self, names: Iterable[str]) -> dict[str, Any]:
        """Return a copy of the state of those callbacks or the batch source, as JSON has it."""
        states = {}
        for name in names:
            state = self._stateful[name].state()
            try:
                states[name] = json.loads(json.dumps(state))
            except TypeError as error:
                raise UserError(
                    f"the state of the callback {name} must be JSON: {error}"
                ) from error
        return states

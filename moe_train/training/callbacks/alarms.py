"""Raises the alarms, and finds the faults that call for a rollback."""

from typing import Any, NamedTuple

from moe_train.config.run_folder import RunFolder
from moe_train.config.schema import Config
from moe_train.diagnostics.alarms import Watch, news_of
from moe_train.diagnostics.remedies import Routers
from moe_train.engines.engine import Engine
from moe_train.models.architectures import architecture_of
from moe_train.objectives.objective import Objective
from moe_train.records import StepResult
from moe_train.tracking.status import Status
from moe_train.training.callbacks.callback import Callback, Run


class Fault(NamedTuple):
    """A loss spike, a streak of steps that were not finite, or a model that cannot sample."""

    first_step: int
    cause: str


class Alarms(Callback):
    """Watches every step, and keeps the alarms in the run's status up to date."""

    def __init__(
        self, config: Config, engine: Engine, objective: Objective, status: Status
    ) -> None:
        routers = Routers.of(engine, _starts_with_trained_routers(config, engine), config.balance)
        layers = [layer.config for layer in engine.anatomy.layers]
        self.has_pretrained_routers = routers.pretrained
        self.fault: Fault | None = None  # that the last step showed
        self._watch = Watch(config.alarms, layers, config.model.paths, objective, routers)
        self._status = status
        self._not_finite = 0  # steps in a row
        self._link_status()

    def before_step(self, run: Run) -> None:
        if any(stage.step == run.step for stage in run.config.stages):
            self._watch.forget_losses()

    def on_step(self, run: Run, result: StepResult) -> None:
        has_loss = not run.config.objective.reward  # a policy gradient's loss stays around 0
        for alarm in self._watch.observe(run.step, result, has_loss):
            run.print("alarm", news_of(alarm))
            if run.rank == 0:
                self._status.save(RunFolder(run.dir))
        if run.is_logged():
            run.log(self._watch.metrics(result))
        if result.applied or result.may_overflow:
            self._not_finite = 0
        else:
            self._not_finite += 1
        self.fault = self._find_fault(run)

    def state(self) -> dict[str, Any]:
        return {"watch": self._watch.state(), "not_finite": self._not_finite}

    def restore(self, state: dict[str, Any]) -> None:
        self._watch.restore(state["watch"])
        self._not_finite = state["not_finite"]
        self._link_status()

    def summary(self, run: Run) -> dict[str, str]:
        titles = [
            alarm.title if alarm.cleared_step is None else f"{alarm.title} (over)"
            for alarm in self._status.alarms
        ]
        rows = {"alarms": ", ".join(dict.fromkeys(titles)) or "none"}
        if self._status.has_baseline:
            rows["alarms"] += "; the routers are judged against how they began"
        if self._status.rollbacks:
            rows["rollbacks"] = ", ".join(
                f"from step {rollback.at_step} to {rollback.to_step}"
                for rollback in self._status.rollbacks
            )
        return rows

    def _find_fault(self, run: Run) -> Fault | None:
        if self._watch.spike:
            return Fault(run.step, f"a spike: {self._watch.spike}")
        if self._not_finite == run.config.recovery.non_finite_steps:
            first_step = run.step - self._not_finite + 1
            return Fault(first_step, f"{self._not_finite} steps that were not finite")
        return None

    def _link_status(self) -> None:
        """Make the status share the watch's list of alarms, so that it sees each new one."""
        self._status.alarms = self._watch.alarms
        self._status.has_baseline = self._watch.baseline is not None


def _starts_with_trained_routers(config: Config, engine: Engine) -> bool:
    if config.run.init_from:
        return True
    # A pretrained model on our own backbone has been upcycled, and its routers are new.
    is_upcycled = architecture_of(engine.model.config).is_ours
    return bool(config.model.pretrained) and not is_upcycled

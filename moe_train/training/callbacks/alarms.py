"""Raises the alarms, and rolls the run back where that is asked for."""

from collections.abc import Callable
from typing import Any

from moe_train.diagnostics.alarms import Watch, news_of
from moe_train.records import StepResult
from moe_train.tracking.status import Status
from moe_train.training.callbacks.callback import Callback, Run


class Alarms(Callback):
    def __init__(
        self,
        watch: Watch,
        status: Status,
        save_status: Callable[[], None],
        recover: Callable[[int, str], None],
    ) -> None:
        """`recover` takes the first bad step, and the cause."""
        self._watch, self._status = watch, status
        self._save_status, self._recover = save_status, recover
        self._not_finite = 0  # steps in a row
        status.alarms, status.has_baseline = watch.alarms, watch.baseline is not None

    def on_step(self, run: Run, result: StepResult) -> None:
        for alarm in self._watch.observe(run.step, result):
            run.print("alarm", news_of(alarm))
            self._save_status()
        if run.is_logged():
            run.log(self._watch.metrics(result))
        self._not_finite = 0 if result.applied or result.may_overflow else self._not_finite + 1
        if self._watch.spike:
            self._recover(run.step, f"a spike: {self._watch.spike}")
        elif (bad := self._not_finite) == run.config.recovery.non_finite_steps:
            self._recover(run.step - bad + 1, f"{bad} steps that were not finite")

    def state(self) -> dict[str, Any]:
        return {"watch": self._watch.state(), "not_finite": self._not_finite}

    def restore(self, state: dict[str, Any]) -> None:
        self._watch.restore(state["watch"])
        self._not_finite, self._status.alarms = state["not_finite"], self._watch.alarms
        self._status.has_baseline = self._watch.baseline is not None

    def summary(self, run: Run) -> dict[str, str]:
        status = self._status
        titles = (a.title + ("" if a.cleared_step is None else " (over)") for a in status.alarms)
        rows = {"alarms": ", ".join(dict.fromkeys(titles)) or "none"}
        if status.has_baseline:
            rows["alarms"] += "; the routers are judged against how they began"
        rollbacks = ", ".join(f"from step {r.at_step} to {r.to_step}" for r in status.rollbacks)
        return rows | ({"rollbacks": rollbacks} if rollbacks else {})

"""Raises the alarms, and rolls the run back where that is asked for."""

import math
from typing import Any

from moe_train.checkpoint.catalog import saved_steps
from moe_train.diagnostics.alarms import Watch
from moe_train.tracking.status import Rollback
from moe_train.training.callbacks import Callback, StepEvent
from moe_train.training.precision import precision_at
from moe_train.training.session import Session


class Alarms(Callback):
    name = "alarms"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._watch = Watch(session.config, session.objective.chance, session.objective.steady_from)
        self._not_finite = 0  # steps in a row
        session.status.alarms = self._watch.alarms

    def after_step(self, event: StepEvent) -> None:
        (step, result, _), session = event, self.session
        overflow = precision_at(session.config.train, step) == "fp16" and math.isfinite(result.loss)
        for alarm in self._watch.observe(step, result, overflow):
            raised = alarm.cleared_step is None
            news = (
                f"WARNING: {alarm}"
                if raised
                else f"over since step {alarm.cleared_step}: {alarm.title}"
            )
            session.console.line("alarm", f"{step}  {news}")
            session.save_status()
        if session.is_logged(step):
            active = sum(alarm.cleared_step is None for alarm in self._watch.alarms)
            session.log(step, {"alarms/active": active})
        self._not_finite = 0 if result.applied or overflow else self._not_finite + 1
        if self._watch.spike:
            self._recover(step, step, f"a spike: {self._watch.spike}")
        elif self._not_finite == session.config.recovery.non_finite_steps:
            self._recover(
                step - self._not_finite + 1, step, f"{self._not_finite} steps that were not finite"
            )

    def _recover(self, first_bad: int, step: int, cause: str) -> None:
        session, settings = self.session, self.session.config.recovery
        if not settings.max_rollbacks:
            return
        earlier = session.engine.ranks.on_first(
            lambda: [s for s in saved_steps(session.folder) if s < first_bad]
        )
        if not earlier or len(session.status.rollbacks) >= settings.max_rollbacks:
            why = (
                "recovery.max_rollbacks is used up"
                if earlier
                else "no checkpoint is from before it"
            )
            session.console.line("recovery", f"{step}  WARNING: no rollback after {cause}; {why}")
            return
        suspect = first_bad - settings.lookback
        to_step = max((s for s in earlier if s < suspect), default=earlier[0])
        first = max(suspect, to_step + 1)
        rows = session.sampler.places(first, step)
        session.rollback = Rollback(
            at_step=step, to_step=to_step, cause=cause, skipped_steps=(first, step), rows=rows
        )

    def state(self) -> dict[str, Any]:
        return {"watch": self._watch.state(), "not_finite": self._not_finite}

    def restore(self, state: dict[str, Any]) -> None:
        self._watch.restore(state["watch"])
        self._not_finite, self.session.status.alarms = state["not_finite"], self._watch.alarms

    def summary(self) -> dict[str, str]:
        status = self.session.status
        titles = dict.fromkeys(
            a.title + ("" if a.cleared_step is None else " (over)") for a in status.alarms
        )
        rollbacks = ", ".join(f"from step {r.at_step} to {r.to_step}" for r in status.rollbacks)
        return {
            "alarms": ", ".join(titles) or "none",
            **({"rollbacks": rollbacks} if rollbacks else {}),
        }

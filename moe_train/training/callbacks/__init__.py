"""Callbacks read each step's results. They run on every rank, in order."""

from typing import Any, NamedTuple

from moe_train.records import StepResult
from moe_train.training.session import Session


class StepEvent(NamedTuple):
    step: int  # counted from 1
    result: StepResult
    seconds: float  # from loading the batch to the end of the update


class Callback:
    name: str  # of its state in a checkpoint

    def __init__(self, session: Session) -> None:
        self.session = session

    def before_step(self, step: int) -> None:
        pass

    def after_step(self, event: StepEvent) -> None:
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """As JSON. `restore` gets it back on a resume."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def summary(self) -> dict[str, str]:
        """Rows for the table at the end of the run."""
        return {}

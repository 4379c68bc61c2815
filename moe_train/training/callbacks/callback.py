"""The base class of callbacks, and what they see of a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

from moe_train.records import StepResult
from moe_train.training.session import Session


class Run:
    """A run in progress, as its callbacks see it."""

    def __init__(self, session: Session) -> None:
        self._session, ranks = session, session.engine.ranks
        self.config, self.steps = session.course.config.model_copy(deep=True), session.steps
        self.dir, self.rank, self.ranks = session.folder.path, ranks.rank, ranks.size
        self.tokenizer = session.corpus.tokenizer

    @property
    def step(self) -> int:
        """Counted from 1. At the start, the steps that are done."""
        return self._session.step

    @property
    def seconds(self) -> float:
        """That the last step took, from loading its batch to the end of its update."""
        return self._session.seconds

    @property
    def metrics(self) -> Mapping[str, float]:
        """Each one's last logged value."""
        return MappingProxyType(self._session.latest)

    @property
    def stopping(self) -> bool:
        """Whether this step is the last, though the budget is not used up."""
        return self._session.stop_reason is not None

    def is_due(self, every: int) -> bool:
        """Every so many steps, unless that is 0, and always at the last."""
        return self.step == self.steps or (every > 0 and self.step % every == 0)

    def is_logged(self) -> bool:
        return self.step <= self.config.log.diag_steps or self.is_due(self.config.log.every)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Numbers, or tensors of one. The first rank's go to metrics.jsonl and MLflow."""
        if "step" in metrics:
            raise ValueError("a metric cannot be named step")
        self._session.log({k: v if isinstance(v, int) else float(v) for k, v in metrics.items()})

    def print(self, tag: str, text: str) -> None:
        self._session.console.line(tag, f"{self.step}  {text}")

    def stop(self, reason: str) -> None:
        """Validate, save and end after this step. One rank's call is enough."""
        self._session.stop_reason = reason

    @contextmanager
    def model(self) -> Iterator[Any]:
        """In evaluation mode and without gradients. Every rank must make the same calls of it."""
        with self._session.evaluating():
            yield self._session.engine.model


class Callback:
    """Its methods are called on every rank."""

    def on_start(self, run: Run) -> None:
        """Before the first step, also of a resume."""

    def before_step(self, run: Run) -> None:
        pass

    def on_step(self, run: Run, result: StepResult) -> None:
        pass

    def on_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        """After each validation but a fine-tune's at step 0."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        pass

    def on_end(self, run: Run) -> None:
        """After the last step, or the last before a signal stopped the run."""

    def state(self) -> dict[str, Any]:
        """As JSON. The first rank's is saved, and `restore` gets it on a resume or a rollback."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def summary(self, run: Run) -> dict[str, str]:
        """Rows for the table at the end of the run."""
        return {}

"""The base class of callbacks, and what they see of a run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from moe_train.offload.lender import lender_of
from moe_train.records import StepResult

if TYPE_CHECKING:
    from moe_train.training.trainer import Trainer


class Run:
    """A run in progress, as its callbacks and its source of batches see it."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.config = trainer.plan.config.model_copy(deep=True)  # changing it changes no run
        self.steps = trainer.steps
        self.dir = trainer.plan.folder.path
        self.rank = trainer.ranks.rank
        self.ranks = trainer.ranks.size
        self.lockstep = trainer.engine.lockstep  # for the sampler, if a pass needs every rank
        self.device = trainer.ranks.device
        self.tokenizer = trainer.plan.corpus.tokenizer

    @property
    def step(self) -> int:
        """The current step, counted from 1. At the start, the number of steps that are done."""
        return self._trainer.step

    @property
    def seconds(self) -> float:
        """The time that the last step took, from loading its batch to the end of its update."""
        return self._trainer.seconds

    @property
    def metrics(self) -> Mapping[str, float]:
        """The last logged value of each metric."""
        return MappingProxyType(self._trainer.metrics)

    @property
    def stopping(self) -> bool:
        """Whether something has asked for this step to be the last."""
        return self._trainer.stop_reason is not None

    def is_due(self, every: int) -> bool:
        """Return True at the last step, and at each multiple of `every` unless that is 0."""
        return self._is_due(self.step, every)

    def is_logged(self, step: int | None = None) -> bool:
        """Return whether the training metrics of this step, or of a given one, are logged."""
        step = self.step if step is None else step
        return step <= self.config.log.diag_steps or self._is_due(step, self.config.log.every)

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Log numbers, or tensors of one. The first rank's go to metrics.jsonl and MLflow."""
        if "step" in metrics:
            raise ValueError("a metric cannot be named step")
        numbers = {
            name: value if isinstance(value, int) else float(value)
            for name, value in metrics.items()
        }
        self._trainer.log(numbers)

    def print(self, tag: str, text: str) -> None:
        """Print `[tag] step  text` on the first rank."""
        self._trainer.console.line(tag, f"{self.step}  {text}")

    def stop(self, reason: str) -> None:
        """Validate, save and end after this step. One rank's call is enough."""
        self._trainer.stop_reason = reason

    @contextmanager
    def model(self) -> Iterator[Any]:
        """Lend the model, in evaluation mode and without gradients.

        Every rank must make the same calls of it.
        """
        with self._trainer.passes.evaluating():
            yield self._trainer.engine.model


class UserRun(Run):
    """Tells the trainer before a user's callback has the model, whose weights it could change."""

    @contextmanager
    def model(self) -> Iterator[Any]:
        self._trainer.prepare_to_lend()
        lender = lender_of(self._trainer.engine.model)
        if lender:
            lender.watch_writes()
        with super().model() as model:
            yield model
        if lender:
            lender.check_writes()


class Callback:
    """Code that runs at the events of a run. Its methods are called on every rank."""

    def on_start(self, run: Run) -> None:
        """Act before the first step, also of a resumed run."""

    def before_step(self, run: Run) -> None:
        """Act before the step `run.step` loads its batch."""

    def on_step(self, run: Run, result: StepResult) -> None:
        """Act after a step's update, and before its validation and its checkpoint."""

    def on_evaluation(self, run: Run, metrics: dict[str, float]) -> None:
        """Act after each validation, except a fine-tune's at step 0."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        """Act once a checkpoint is whole."""

    def on_end(self, run: Run) -> None:
        """Act after the last step, or the last before a signal stopped the run."""

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint is to hold, as JSON. The first rank's is saved."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a checkpoint's state, on a resume or a rollback."""

    def summary(self, run: Run) -> dict[str, str]:
        """Return rows for the table at the end of the run."""
        return {}


def listens_for_saves(callbacks: Iterable[Callback]) -> bool:
    """Return whether any of the callbacks defines `on_save`."""
    return any(type(callback).on_save is not Callback.on_save for callback in callbacks)

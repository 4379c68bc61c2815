"""What the training loop needs of a source of batches. `batches.py` chooses a run's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from moe_train.data.packing import Row
from moe_train.errors import UserError
from moe_train.objectives.objective import Objective
from moe_train.records import Batch
from moe_train.tracking.status import Rollback
from moe_train.training.callbacks.callback import Run


class BatchFailure(UserError):
    """No rank has its batch, but the weights are sound. The run saves them, and stops."""


class BatchSource(ABC):
    """The training loop's supply of batches. Every rank has one, and makes the same calls of it.

    A step's global batch may depend on the seed, the step, the weights and the source's state. It
    must not depend on the number of ranks, or on how it is divided into micro-batches. The plan
    builds one only for its errors, so a constructor must start nothing that needs `close`.
    """

    @abstractmethod
    def micro_batches(self, run: Run) -> list[Batch]:
        """Return this rank's part of the global batch of `run.step`.

        It is called once for each step, with the weights that the step will update. A source
        samples from them inside `run.model()`, with generators that it seeds by the step, and
        reports through `run.log`.
        """

    def after_step(self, run: Run, objective: Objective) -> dict[str, float]:
        """Act once the step has been taken, and return metrics of its batch."""
        return {}

    @abstractmethod
    def sequences(self, step: int) -> list[Row]:
        """Return the stored sequences that a step's global batch is made from, in order."""

    @abstractmethod
    def places(self, first_step: int, last_step: int) -> list[tuple[int, int]]:
        """Return the data source and the number of each sequence of those steps of one stage."""

    @abstractmethod
    def skip(self, rollback: Rollback) -> None:
        """Keep a rollback's sequences out of every step after the one that it returns to."""

    @abstractmethod
    def epochs(self, steps: int) -> float:
        """Return how many passes over the training data so many steps make."""

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for the next batch to be the same, as JSON.

        The first rank's is saved. Any number of ranks may resume from it, so gather their parts.
        """
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take up a checkpoint's state, on a resume or a rollback."""

    def tensors(self, run: Run) -> dict[str, Tensor]:
        """Return the part of the state that is too large for JSON, on the CPU."""
        return {}

    def restore_tensors(self, run: Run, tensors: Mapping[str, Tensor]) -> None:  # noqa: B027
        """Take up what `tensors` gave for a checkpoint."""

    def close(self) -> None:  # noqa: B027
        """End any work in the background. It is called when training ends, for whatever reason."""

"""What an objective may do beside giving a loss. It takes a role by defining the role's members."""

from collections.abc import Collection, Iterable
from typing import Protocol, runtime_checkable

from transformers import PreTrainedModel

from moe_train.data.store import Store
from moe_train.objectives.objective import Tallies
from moe_train.records import Batch


@runtime_checkable
class Likelihood(Protocol):
    """Its loss is a token's cross-entropy, so it has a perplexity."""

    scores_all_text: bool  # whether it is also the length of a code, and so gives bits per byte


@runtime_checkable
class Curriculum(Protocol):
    @property
    def steady_from(self) -> int:
        """The step from which the task gets no harder."""


@runtime_checkable
class DataCheck(Protocol):
    def check_data(self, part: str, stores: Collection[Store]) -> None:
        """Refuse `training` or `validation` data that does not suit it."""


@runtime_checkable
class Baselines(Protocol):
    def baselines(self, train: Iterable[Store], val: Iterable[Store]) -> dict[str, float]:
        """Return validation metrics that no model has a part in."""


@runtime_checkable
class Assessment(Protocol):
    def assess(self, model: PreTrainedModel, batch: Batch) -> Tallies:
        """Return what a validation adds to the loss's tallies, from the batch as it was packed."""


@runtime_checkable
class Study(Protocol):
    def study(self, model: PreTrainedModel, sample: Batch) -> dict[str, float]:
        """Return metrics that are no sums, from a few validation sequences that every rank has."""


@runtime_checkable
class Symptoms(Protocol):
    def symptoms(self, metrics: dict[str, float]) -> dict[str, str]:
        """Return what is wrong with a step's own metrics, by the kind of alarm."""


@runtime_checkable
class Preview(Protocol):
    def spell_out(self, batch: Batch) -> list[list[tuple[str, bool]]]:
        """Spell a first sequence that is no text, as lines of pieces marked if learnt."""


@runtime_checkable
class NoText(Protocol):
    cannot_write: str  # why its model continues no text

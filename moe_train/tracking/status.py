"""status.json: how far a run is to go, its alarms and rollbacks, and how it ended."""

from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from moe_train.config.run_folder import RunFolder
from moe_train.errors import UserError
from moe_train.files import write_atomically

FORMAT_VERSION = 1
PRUNED = "the search pruned it"  # a reason to finish early

Outcome = Literal["finished", "stopped", "failed"]


class Alarm(BaseModel):
    kind: str
    layer: int | None = None
    part: str | None = None  # the expert group or the component
    first_step: int  # that was bad
    raised_step: int
    cleared_step: int | None = None  # the first of the good steps since
    finding: str
    remedy: str

    @property
    def title(self) -> str:
        part = f" ({self.part})" if self.part else ""
        where = "" if self.layer is None else f" in layer {self.layer}"
        return f"{self.kind.replace('_', ' ')}{where}{part}"

    def __str__(self) -> str:
        return f"{self.title}, from step {self.first_step}: {self.finding}. {self.remedy}"


class Rollback(BaseModel):
    at_step: int
    to_step: int
    cause: str
    skipped_steps: tuple[int, int]  # the first and the last
    rows: list[tuple[int, int]]  # their sources and numbers. No step after `to_step` takes them


class Status(BaseModel):
    format_version: int = FORMAT_VERSION
    steps: int
    flops_per_token: int
    outcome: Outcome | None = None  # None if running or killed
    reason: str | None = None
    alarms: list[Alarm] = []
    has_baseline: bool = False  # whether the routers are judged against how they began
    rollbacks: list[Rollback] = []

    def save(self, folder: RunFolder) -> None:
        write_atomically(folder.status, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        """Return the run's status, or None if it has none."""
        try:
            status = cls.model_validate_json(folder.status.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise UserError(
                f"{folder.status} is damaged ({error.errors()[0]['msg']}). Deleting it loses the "
                "record of any rows that a rollback skipped"
            ) from error
        if status.format_version > FORMAT_VERSION:
            raise UserError(f"{folder.status} is from a newer moe-train; upgrade this one")
        return status

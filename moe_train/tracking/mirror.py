"""What a feeder asks of the part that knows one tracker."""

from abc import ABC, abstractmethod
from typing import Literal

from moe_train.config.run_folder import RunFolder

Ending = Literal["FINISHED", "FAILED", "KILLED"]


class Mirror(ABC):
    """Makes a tracker's copy of a run match the run's folder, however far an earlier one got."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    @abstractmethod
    def send(self) -> None:
        """Send what the tracker does not have yet."""

    @abstractmethod
    def finish(self, ending: Ending) -> None:
        """Tell the tracker how the run has ended."""

    def send_files(self) -> None:  # noqa: B027
        """Send the files that the tracker keeps beside the metrics, if it keeps any."""

    def link(self) -> str | None:
        """Return the way to this run's own page, if only the tracker can tell it."""
        return None

"""The part of a mirror that is the same for each of Accelerate's trackers."""

import json
import math
import os
from abc import abstractmethod

import yaml
from accelerate import PartialState
from accelerate.tracking import GeneralTracker

from moe_train.config.run_folder import RunFolder
from moe_train.tracking.metrics_log import read_metrics
from moe_train.tracking.mirror import Ending, Mirror
from moe_train.tracking.passwords import without_secrets
from moe_train.tracking.status import Rollback, Status

# By any of these, Accelerate would take the feeder for one of the run's ranks, and join them.
_OF_LAUNCHERS = (
    "LOCAL_RANK",
    "WORLD_SIZE",
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "ACCELERATE_USE_SAGEMAKER",
    "ACCELERATE_TORCH_DEVICE",
)


class AccelerateMirror(Mirror):
    """Logs metrics.jsonl to a tracker, which it starts anew after each rollback."""

    def __init__(self, folder: RunFolder) -> None:
        """This changes the process's variables and Accelerate's state, so it is for a feeder."""
        super().__init__(folder)
        for name in _OF_LAUNCHERS:
            os.environ.pop(name, None)
        PartialState(cpu=True)  # which the trackers need
        record = json.loads(folder.record.read_bytes())
        self._run_id: str = record["id"]
        self._settings = without_secrets(yaml.safe_load(folder.config.read_bytes()))
        self._settings["facts"] = record["facts"]
        self._start()

    @abstractmethod
    def _open(self) -> tuple[GeneralTracker, int]:
        """Return a started tracker, and the first step that it has to be sent."""

    def _start(self) -> None:
        self._rollbacks = self._read_rollbacks()
        self._offset = 0  # in metrics.jsonl
        self._tracker, self._step = self._open()

    def _read_rollbacks(self) -> list[Rollback]:
        status = Status.of(self._folder)
        return status.rollbacks if status else []

    def send(self) -> None:
        if len(self._read_rollbacks()) > len(self._rollbacks):
            self.finish("FAILED")
            self._start()
        for line, offset in read_metrics(self._folder.metrics, self._offset):
            step = line.pop("step")
            if step >= self._step:
                values = {key: math.nan if value is None else value for key, value in line.items()}
                self._tracker.log(values, step=step)
                self._step = step
            self._offset = offset

    def finish(self, ending: Ending) -> None:
        self._tracker.finish()

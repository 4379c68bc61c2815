"""Where a run keeps what."""

from pathlib import Path
from typing import NamedTuple


class RunFolder(NamedTuple):
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record(self) -> Path:
        """The run's identity, and the versions and layout that it last ran with."""
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def is_run(self) -> bool:
        return self.record.is_file()

"""metrics.jsonl, the record of a run."""

import json
import logging
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_train.files import writing

logger = logging.getLogger(__name__)


class MetricsLog:
    def __init__(self, path: Path, step: int | None = None) -> None:
        """To continue after `step`, drop what an earlier attempt wrote later."""
        self._path = path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if step is not None:
                os.truncate(path, _end_of_step(path, step))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")


def has_steps_after(path: Path, step: int) -> bool:
    return path.exists() and _end_of_step(path, step) < path.stat().st_size


def read_metrics(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each whole line from a byte offset on, with the offset that follows it."""
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return  # still being written
            offset += len(line)
            if _step_of(line) < math.inf:
                yield json.loads(line), offset
            elif line.strip():
                logger.warning("%s: left out a damaged line, before byte %d", path, offset)


def _end_of_step(path: Path, step: int) -> int:
    """Return the offset after a step's last line. The search starts at the log's end."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        end = log.rfind(b"\n") + 1
        while end:
            start = log.rfind(b"\n", 0, end - 1) + 1
            if _step_of(log[start:end]) <= step:
                break
            end = start
        return end


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # what a crash left after the last checkpoint

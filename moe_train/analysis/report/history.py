"""Reads a run's config, status and metrics, whether it is finished, running or killed."""

import logging
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from moe_train.config.run_folder import SWEEP_FILE, RunFolder
from moe_train.config.schema import Config
from moe_train.config.stored import run_settings
from moe_train.config.validation import validate
from moe_train.errors import UserError
from moe_train.tracking.status import Status

logger = logging.getLogger(__name__)

Values = NDArray[np.float64]

_KEPT = (
    "train/",
    "val/",
    "grad/",
    "rl/",
    "paths/",
    "topology/",
    "moe/drift",
    "moe/entropy",
    "moe/max_load",
    "moe/experts_per",
)
_KEPT_BY_LAYER = ("/entropy", "/max_load")


@dataclass
class History:
    folder: RunFolder
    config: Config
    status: Status | None  # a run from before there were alarms has none
    series: dict[str, tuple[Values, Values]]  # steps and values, by metric

    @property
    def name(self) -> str:
        return self.config.run.name or self.folder.path.resolve().name

    @property
    def step(self) -> int:
        return int(max((steps[-1] for steps, _ in self.series.values()), default=0))

    @property
    def has_baseline(self) -> bool:
        """Return whether the run's routers are judged against how they began."""
        return bool(self.status and self.status.has_baseline)

    def last(self, metric: str) -> float:
        return float(self.series[metric][1][-1]) if metric in self.series else math.nan

    def settled(self, metric: str) -> float:
        """Return a noisy metric's mean over the last tenth of the steps."""
        if metric not in self.series:
            return math.nan
        steps, values = self.series[metric]
        return float(values[steps > 0.9 * steps[-1]].mean())

    @property
    def tokens_per_sec(self) -> float:
        """Return the throughput over all the steps."""
        seconds = self.spent("seconds", np.array([self.step]))
        return self.last("train/tokens") / seconds.item() if seconds else math.nan

    def spent(self, unit: str, steps: Values) -> Values | None:
        """Return the `tokens`, `FLOPs` or `seconds` of training up to those steps, if known."""
        if "train/tokens" not in self.series:
            return None
        logged_steps, totals = self.series["train/tokens"]
        if unit == "FLOPs":
            if self.status is None:
                return None
            totals = totals * self.status.flops_per_token
        elif unit == "seconds":
            _, speeds = self.series.get("train/tokens_per_sec", (None, np.empty(0)))
            if len(speeds) != len(logged_steps):
                return None
            totals = np.cumsum(np.diff(totals, prepend=0) / np.maximum(speeds, 1e-9))
        return np.interp(steps, np.append(0, logged_steps), np.append(0, totals))


def read_history(path: Path) -> History:
    folder = RunFolder(path)
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if (path / SWEEP_FILE).is_file():
        raise UserError(
            f"{path} is a sweep, which has its own report.html; for a new one, give its trials: "
            f"{path}/*/"
        )
    if not (folder.config.is_file() and folder.metrics.is_file()):
        raise UserError(f"{path} is not a run folder: it needs config.yaml and metrics.jsonl")
    config = validate(run_settings(folder))
    return History(folder, config, Status.of(folder), _read_series(folder.metrics))


def _read_series(path: Path) -> dict[str, tuple[Values, Values]]:
    columns: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, ...
    wanted: dict[tuple[str, ...], list[str]] = {}  # by a line's keys, which rarely change
    damaged = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                values = from_json(line.removeprefix(b"\xef\xbb\xbf"))  # faster than json's
                keys = tuple(values)
                if keys not in wanted:
                    wanted[keys] = [key for key in keys if _is_kept(key)]
                step = float(values["step"])
                for key in wanted[keys]:
                    value = math.nan if values[key] is None else float(values[key])
                    columns[key].extend((step, value))
            except (ValueError, TypeError, KeyError, AttributeError):
                if line.strip() and line.endswith(b"\n"):  # the last may be half written
                    damaged.append(number)
    if damaged:
        logger.warning(
            "%s: left out %d damaged line(s), from line %d", path, len(damaged), damaged[0]
        )
    return {key: (np.array(pairs[::2]), np.array(pairs[1::2])) for key, pairs in columns.items()}


def _is_kept(key: str) -> bool:
    return key.startswith(_KEPT) or (key.startswith("moe/layer_") and key.endswith(_KEPT_BY_LAYER))

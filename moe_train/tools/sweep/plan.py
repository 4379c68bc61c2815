"""A sweep's settings, and the job of each of its trials."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from moe_train import limits
from moe_train.config.deepspeed_file import read_deepspeed
from moe_train.config.effects import refuse_ineffective
from moe_train.config.layout import Layout
from moe_train.config.loader import ConfigSource, choices_for, load_with_fixed
from moe_train.config.schema import Config
from moe_train.config.workload import Inherited, Workload, plan_workload
from moe_train.errors import UserError
from moe_train.tools.sweep.space import Point, Range, Space, dense_twin, grid

_CHECKED_TRIALS = 200


class SweepPlan(NamedTuple):
    source: ConfigSource
    overrides: tuple[str, ...]
    base: Config
    folder: Path
    space: Space
    cases: dict[str, str]
    seeds: int
    trials: int | None
    dense_baseline: bool
    deepspeed: str | os.PathLike[str] | None
    ranks: int
    metric: str | None  # that the user has chosen to rank by

    def trial_folder(self, point: Point, seed: int) -> Path:
        return self.folder / point.folder_name(seed)

    def workload(self, point: Point, seed: int, inherited: Inherited | None = None) -> Workload:
        """All trials take the rows in one order, whatever their seeds."""
        order = self.base.run.seed if self.base.data.seed is None else self.base.data.seed
        own = f"run.dir={self.trial_folder(point, seed)}", f"run.seed={seed}", "run.resume=auto"
        layout = Layout(self.ranks, read_deepspeed(self.deepspeed) if self.deepspeed else None)
        overrides = *self.overrides, f"data.seed={order}", *point.overrides, *own
        workload = plan_workload(self.source, overrides, layout, inherited)
        prefix = f"{self.base.run.name}: " if self.base.run.name else ""
        workload.config.run.name = f"{prefix}{point.label}, seed {seed}"
        return workload

    def points(self) -> list[Point]:
        """The grid's, unless this is a search, and then any dense baselines."""
        points = [] if self.trials else list(grid(self.space, self.cases))
        if not self.dense_baseline:
            return points
        twins: dict[str, Point] = {}
        for point in points or [Point("base", ())]:
            if self.fault(point) is None:
                config = self._config(point.overrides)
                overrides = *point.overrides, *dense_twin(config)
                twin = self._config(overrides)
                if config.model.moe.experts:
                    identity = twin.model_dump_json(exclude={"run"}, exclude_defaults=True)
                    label = f"dense, as {point.label}"
                    twins.setdefault(identity, Point(label, overrides, identity))
        only = [twin._replace(label="dense") for twin in twins.values()]
        if not twins and any(self.fault(point) is None for point in points or [Point("base", ())]):
            raise UserError("every config of this sweep is dense already; drop --dense-baseline")
        return points + (only if len(only) == 1 else list(twins.values()))

    def fault(self, point: Point) -> UserError | None:
        try:
            self.workload(point, self.base.run.seed)
        except UserError as error:
            return error
        return None

    def corners(self) -> Iterator[Point]:
        """Give the grid, in which a search's ranges have only their ends."""
        ends: Space = {
            key: [f"{end:.0f}" if values.whole else str(end) for end in values[:2]]
            if isinstance(values, Range) and self.trials
            else values
            for key, values in self.space.items()
        }
        return islice(grid(ends, self.cases), limits.SWEEP_GRID)

    def check(self) -> None:
        """A config that cannot train is a failed trial, unless they are all like that."""
        points = list(self.corners())
        sample = list(islice((point for point in points if not self.fault(point)), _CHECKED_TRIALS))
        if not sample:
            self.workload(points[0], self.base.run.seed)  # for its error
        trials = [
            choices_for(
                self._config(point.overrides), self.source, (*self.overrides, *point.overrides)
            )
            for point in sample
        ]
        for trial in trials:
            trial.config.data.require_training_data()
        if len(sample) < _CHECKED_TRIALS:  # or a later trial might be the one to use a key
            refuse_ineffective(*trials)
        self.points()

    def _config(self, overrides: tuple[str, ...]) -> Config:
        return load_with_fixed(self.source, (*self.overrides, *overrides), {})

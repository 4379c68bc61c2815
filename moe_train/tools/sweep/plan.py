"""A sweep's settings, and the request for each of its trials."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from moe_train import limits
from moe_train.analysis.scaling import FEWEST_BUDGETS
from moe_train.config.effects import refuse_ineffective
from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.tools.sweep.space import Point, Range, Space, dense_twin, grid
from moe_train.training.request import Request

_CHECKED_TRIALS = 200


class SweepPlan(NamedTuple):
    request: Request  # that each trial adds its overrides to
    base: Config  # of that request
    folder: Path
    space: Space
    cases: dict[str, str]
    seeds: int
    trials: int | None
    dense_baseline: bool
    metric: str | None  # that the user has chosen to rank by
    arguments: tuple[
        str, ...
    ] = ()  # the request's config and overrides, as `train` would take them
    predict: float | None = None  # the budget in FLOPs of a larger run

    def trial_folder(self, point: Point, seed: int) -> Path:
        return self.folder / point.folder_name(seed)

    def trial_request(self, point: Point, seed: int) -> Request:
        """Return a trial's request. All trials take the data in one order, whatever their seeds."""
        prefix = f"{self.base.run.name}: " if self.base.run.name else ""
        return self.request.with_overrides(
            f"data.seed={self.base.data_seed}",
            *point.overrides,
            f"run.dir={self.trial_folder(point, seed)}",
            f"run.name={prefix}{point.label}, seed {seed}",
            f"run.seed={seed}",
            "run.resume=auto",
        )

    def arguments_but_size(self, point: Point) -> list[str]:
        """Return the arguments that would train the point at another size, outside the sweep."""
        words = *self.arguments, *point.overrides
        return [word for word in words if not re.match(r"(size(\.\w+)?|run\.(dir|name))=", word)]

    def trial_config(self, point: Point) -> Config:
        """Return the config of the point's first trial, as far as it is known without the model."""
        return self.trial_request(point, self.base.run.seed).draft.config

    def fault(self, point: Point) -> UserError | None:
        """Return the error that the point's config would be refused with, if any."""
        try:
            self.trial_config(point)
        except UserError as error:
            return error
        return None

    def points(self) -> list[Point]:
        """Return the grid's points, unless this is a search, and then any dense baselines."""
        points = [] if self.trials else list(grid(self.space, self.cases))
        if not self.dense_baseline:
            return points
        return points + self._dense_twins(points or [Point("base", ())])

    def corners(self) -> Iterator[Point]:
        """Yield the grid, in which a search's ranges have only their ends."""
        space: Space = {
            key: values.ends() if isinstance(values, Range) and self.trials else values
            for key, values in self.space.items()
        }
        return islice(grid(space, self.cases), limits.SWEEP_GRID)

    def check(self) -> None:
        """Refuse a sweep that cannot work. A config that cannot train is only a failed trial."""
        points = list(self.corners())
        sample = list(islice((point for point in points if not self.fault(point)), _CHECKED_TRIALS))
        if not sample and (fault := self.fault(points[0])):
            raise fault
        trials = []
        for point in sample:
            layers = self.request.layers.with_overrides(*point.overrides)
            config = layers.config()
            config.data.require_training_data()
            trials.append(layers.choices(config))
        if len(sample) < _CHECKED_TRIALS:  # or a later trial might be the one to use a key
            refuse_ineffective(*trials)
        budgets = {trial.config.size.flops or trial.config.size.depth for trial in trials} - {None}
        if self.predict and len(budgets) < FEWEST_BUDGETS and not self.trials:
            raise UserError(
                f"--predict needs at least {FEWEST_BUDGETS} budgets to fit; add --vary "
                "size.flops=A,B,C"
            )
        self.points()  # which refuses a dense baseline that makes no sense

    def _dense_twins(self, points: list[Point]) -> list[Point]:
        """Return one dense baseline for each different amount of compute among the points."""
        trainable = [point for point in points if self.fault(point) is None]
        twins: dict[str, Point] = {}
        for point in trainable:
            config = self._config(point.overrides)
            overrides = (*point.overrides, *dense_twin(config))
            if config.model.moe.experts:
                twin = self._config(overrides)
                identity = twin.model_dump_json(exclude={"run"}, exclude_defaults=True)
                twins.setdefault(identity, Point(f"dense, as {point.label}", overrides, identity))
        if trainable and not twins:
            raise UserError("every config of this sweep is dense already; drop --dense-baseline")
        if len(twins) == 1:
            return [twin._replace(label="dense") for twin in twins.values()]
        return list(twins.values())

    def _config(self, overrides: tuple[str, ...]) -> Config:
        return self.request.layers.with_overrides(*overrides).config()

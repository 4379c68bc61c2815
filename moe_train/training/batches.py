"""A run's stages, each with its settings and its rows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moe_train.config.batching import Batching
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.data.sampler import Sampler
from moe_train.data.store import Store
from moe_train.records import Batch


class Stage(NamedTuple):
    first_step: int
    config: Config  # as it holds in this stage
    batching: Batching
    sampler: Sampler


class Course:
    """A run without `stages` has one."""

    def __init__(self, workload: Workload, stores: Mapping[str, Store]) -> None:
        self.config = workload.config
        self.stages: list[Stage] = []
        for step, (_, config, _, batching) in workload.stages().items():
            after = (self.stages[-1].sampler, step) if self.stages else None
            sampler = Sampler(stores, config.data, batching, config.run.seed, after)
            self.stages.append(Stage(step, config, batching, sampler))

    def at(self, step: int) -> Stage:
        return next(stage for stage in reversed(self.stages) if stage.first_step <= max(1, step))

    def micro_batches(self, step: int, rank: int) -> list[Batch]:
        return self.at(step).sampler.micro_batches(step, rank)

    def skip(self, places: Iterable[tuple[int, int]], of_step: int, after_step: int) -> None:
        """Those rows of a step, in every stage that has rows of that length."""
        places, length = list(places), self.at(of_step).config.data.seq_len
        for stage in self.stages:
            if stage.config.data.seq_len == length:
                stage.sampler.skip(places, after_step)

    def epochs(self, steps: int) -> float:
        stages = [stage for stage in self.stages if stage.first_step <= steps]
        ends = [*(stage.first_step for stage in stages[1:]), steps + 1]
        samplers = (stage.sampler for stage in stages)
        return sum(own.draws(end).start / own.rows for own, end in zip(samplers, ends, strict=True))

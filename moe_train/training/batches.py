"""Where each step's micro-batches come from.

A new source of batches is a subclass of `BatchSource`, chosen in `make_batch_source`.
"""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from moe_train.config.workload import Workload
from moe_train.data.packing import Row
from moe_train.data.sampler import Sampler
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.records import Batch
from moe_train.tracking.status import Rollback
from moe_train.training.batch_source import BatchSource
from moe_train.training.callbacks.callback import Run
from moe_train.training.on_policy.source import SampledBatches

T = TypeVar("T")


def make_batch_source(workload: Workload, stores: Mapping[str, Store]) -> BatchSource:
    """Return the source that the config calls for. This is the one place that chooses one."""
    if workload.config.objective.samples_batches:
        return SampledBatches(workload, stores)
    return CorpusBatches(workload, stores)


def stored_batches(workload: Workload, stores: Mapping[str, Store]) -> "CorpusBatches":
    """Return the config's source for a tool that reads its batches without a run."""
    source = make_batch_source(workload, stores)
    if type(source) is not CorpusBatches:
        raise UserError(f"{type(source).__name__} makes its batches only in a run of `train`")
    return source


class CorpusBatches(BatchSource):
    """Batches of the stored training data, which follow from the seed and the step alone.

    Each stage has a sampler, which goes on where the stage before it ended. While a step runs, a
    thread packs the next one's batches.
    """

    def __init__(self, workload: Workload, stores: Mapping[str, Store]) -> None:
        self._samplers: dict[int, Sampler] = {}  # by the first step of their stage
        self._lengths: dict[int, int] = {}  # of a sequence, likewise
        previous: Sampler | None = None
        for first_step, stage in workload.stages().items():
            config = stage.config
            after = (previous, first_step) if previous else None
            previous = Sampler(stores, config.data, stage.batching, config.data_seed, after)
            self._samplers[first_step] = previous
            self._lengths[first_step] = config.data.seq_len
        self._packer: ThreadPoolExecutor | None = None
        self._prefetched: dict[int, Future[list[Batch]]] = {}  # by step

    def micro_batches(self, run: Run) -> list[Batch]:
        packer = self._packer = self._packer or ThreadPoolExecutor(1)
        current = self._prefetched.get(run.step)
        if current is None:
            current = packer.submit(self._load, run.step, run.rank, run.device)
        upcoming = packer.submit(self._load, run.step + 1, run.rank, run.device)
        self._prefetched = {run.step + 1: upcoming}
        return current.result()

    def read(self, step: int, rank: int) -> list[Batch]:
        """Return a rank's micro-batches of any step, without a run and without prefetching."""
        return in_stage(self._samplers, step).micro_batches(step, rank)

    def sequences(self, step: int) -> list[Row]:
        sampler = in_stage(self._samplers, step)
        return [sampler.row(draw) for draw in sampler.draws(step)]

    def places(self, first_step: int, last_step: int) -> list[tuple[int, int]]:
        return in_stage(self._samplers, last_step).places(first_step, last_step)

    def skip(self, rollback: Rollback) -> None:
        self.close()  # a prefetched batch may hold those sequences
        length = in_stage(self._lengths, rollback.at_step)
        for first_step, sampler in self._samplers.items():
            # At another length, the same numbers stand for other text.
            if self._lengths[first_step] == length:
                sampler.skip(rollback.rows, rollback.to_step)

    def epochs(self, steps: int) -> float:
        first_steps = [step for step in self._samplers if step <= steps]
        ends = [*first_steps[1:], steps + 1]
        epochs = 0.0
        for first_step, end in zip(first_steps, ends, strict=True):
            sampler = self._samplers[first_step]
            epochs += sampler.draws(end).start / sampler.rows
        return epochs

    def close(self) -> None:
        if self._packer:
            self._packer.shutdown()
        self._packer = None
        self._prefetched = {}

    def _load(self, step: int, rank: int, device: torch.device) -> list[Batch]:
        batches = self.read(step, rank)
        if device.type != "cuda":
            return batches
        with torch.cuda.device(device):  # or this thread would open a context on the first GPU
            return [batch.map(torch.Tensor.pin_memory) for batch in batches]


def stage_start(by_first_step: Mapping[int, object], step: int) -> int:
    """Return the first step of the stage that holds a step. Step 0 counts as the first stage's."""
    return max(first_step for first_step in by_first_step if first_step <= max(1, step))


def in_stage(by_first_step: Mapping[int, T], step: int) -> T:
    """Return the entry of the stage that holds a step."""
    return by_first_step[stage_start(by_first_step, step)]

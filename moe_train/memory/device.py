"""Whether a workload fits a device's memory."""

import math
from typing import Literal, NamedTuple

import torch

from moe_train.config.workload import Workload
from moe_train.engines.distributed.capacity import usable_memory
from moe_train.memory.estimate import Memory, MemoryModel, ModelSizes
from moe_train.training.memory import SAFE_SHARE, cpu_room, with_smallest_micro_batch

Verdict = Literal["fits", "tight", "no"]


class Fit(NamedTuple):
    memory: Memory  # per rank, with the micro-batch that needs least
    verdict: Verdict | None  # None if the device's memory is unknown


class Device(NamedTuple):
    name: str
    memory: float | None  # bytes: of one GPU, or of the machine whose CPU all ranks share

    @property
    def is_gpu(self) -> bool:
        return self.name == "cuda"

    def fit(self, workload: Workload, sizes: ModelSizes) -> Fit:
        """Return the least that a workload needs here, and whether that fits."""
        # `auto` may go down to one sequence, but gradient accumulation takes memory too.
        estimates = [
            MemoryModel(candidate, sizes, self.is_gpu).estimate()
            for candidate in (workload, with_smallest_micro_batch(workload))
        ]
        memory = min(estimates, key=lambda estimate: estimate.total)
        return Fit(memory, self.verdict(memory, workload.layout.ranks))

    def room(self, ranks: int) -> float:
        """Return the bytes that an `auto` micro-batch may bring a rank to."""
        assert self.memory is not None
        return SAFE_SHARE * self.memory if self.is_gpu else cpu_room(ranks)

    def verdict(self, memory: Memory, ranks: int) -> Verdict | None:
        if self.memory is None:
            return None
        sharing_ranks = 1 if self.is_gpu else ranks
        share = sharing_ranks * memory.total / self.memory
        if share <= SAFE_SHARE:
            return "fits"
        return "tight" if share <= 1 else "no"


def choose_device(name: str | None, gpu_memory: float | None) -> Device:
    """Return the device that the arguments describe, or this machine's. `gpu_memory` is in GB."""
    if gpu_memory is not None:
        return Device("cuda", gpu_memory * 1e9)
    if name != "cpu" and torch.cuda.is_available():
        return Device("cuda", torch.cuda.get_device_properties(0).total_memory)
    if name == "cuda":
        return Device("cuda", None)
    memory = usable_memory()
    return Device("cpu", memory if memory < math.inf else None)

"""The memory that a run has, and whether an estimate fits it."""

import math
from typing import Literal, NamedTuple

# Of the memory. The rest is for the estimate's error, fragmentation and workspaces.
SAFE_SHARE = 0.8
# Up to here, a tight fit is a better bet than to offload, or to change what is trained.
WORKABLE_SHARE = 0.9

Verdict = Literal["fits", "tight", "no"]


class Memory(NamedTuple):
    """Bytes on one rank's device, and then in host memory."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int  # gathered weights, copies made in the update, and on a CPU the process itself
    offloaded: int  # what the rank keeps on the host, beside a GPU
    host: int  # of all of a node's ranks. What they share counts once
    mapped: int  # the part of `host` that is pages of files, which the kernel can take back

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.overhead


class Device(NamedTuple):
    """A kind of device, and the node that it is in. Memory that is unknown is infinite."""

    name: str
    gpu_memory: float = math.inf  # bytes, of each
    host_memory: float = math.inf
    ranks_per_node: int = 1  # at most

    @property
    def is_gpu(self) -> bool:
        return self.name == "cuda"

    @property
    def memory(self) -> float | None:
        """The bytes of one GPU, or of the machine whose CPU all ranks share."""
        memory = self.gpu_memory if self.is_gpu else self.host_memory
        return memory if memory < math.inf else None

    def share(self, memory: Memory) -> float:
        """Return the share that an estimate takes of the GPU or of the host, whichever is more."""
        return max(memory.total / self.gpu_memory, memory.host / self.host_memory)

    def verdict(self, memory: Memory) -> Verdict | None:
        """Return whether an estimate fits, or None if the device's memory is unknown."""
        if self.memory is None:
            return None
        share = self.share(memory)
        if share <= SAFE_SHARE:
            return "fits"
        return "tight" if share <= 1 else "no"

"""Tunes this process for training on the machine at hand, and measures its memory."""

import os
import resource
import sys

import torch

from moe_train.config.layout import ranks_on_this_machine
from moe_train.config.workload import Workload
from moe_train_kernels.machine import keep_freed_memory

_WIDE = 2048  # a hidden size


def tune_process(workload: Workload) -> None:
    """Set the threads, the allocator and determinism, unless the environment already does."""
    if workload.config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    ranks_here = ranks_on_this_machine()
    if ranks_here > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, torch.get_num_threads() // ranks_here)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
    tune_allocator(workload)


def tune_allocator(workload: Workload) -> None:
    """Set how much freed memory is kept, for a workload whose model and precision are settled."""
    # Gathered weights come and go, and would fragment the heap of a layout chosen to save memory.
    gathers = workload.layout.stage == 3
    # Page faults matter little beside the matmuls of a wide model, or of any in fp32. The gaps in
    # the heap would add half to what a wide model's activations take.
    config = workload.config
    is_wide = config.model.hidden_size >= _WIDE
    saves_memory = config.model.quantize and config.train.precision == "fp32"
    keep_freed_memory(2**20 if is_wide or saves_memory else 2**25 if gathers else 2**27)


def return_large_blocks() -> None:
    """Give large tensors back once they are freed. On the heap, small ones would pin them."""
    keep_freed_memory(2**20)


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

"""Tunes this process for training on the machine at hand, and measures its memory."""

import os
import resource
import sys

import torch

from moe_train.config.layout import ranks_on_this_machine
from moe_train.config.workload import Workload
from moe_train_kernels.machine import keep_freed_memory

_WIDE = 2048  # a hidden size
# The largest freed block that the heap keeps, in bytes. Larger ones go back to the system.
_KEEP_SMALL = 2**20
_KEEP_MEDIUM = 2**25
_KEEP_LARGE = 2**27


def tune_process(workload: Workload) -> None:
    """Set the threads and determinism, unless the environment already does."""
    if workload.config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    ranks_here = ranks_on_this_machine()
    if ranks_here > 1 and "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, torch.get_num_threads() // ranks_here)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)


def tune_allocator(workload: Workload) -> None:
    """Set how much freed memory is kept, for a workload whose model and precision are settled."""
    keep_freed_memory(_largest_kept_block(workload))


def _largest_kept_block(workload: Workload) -> int:
    """Weigh the page faults of new memory against the gaps that kept blocks leave in the heap."""
    config = workload.config
    if config.model.hidden_size >= _WIDE:  # the gaps would add half to its activations
        return _KEEP_SMALL
    if config.model.quantize and config.train.precision == "fp32":  # slow, and meant to be small
        return _KEEP_SMALL
    if workload.layout.stage == 3:  # gathered weights come and go
        return _KEEP_MEDIUM
    return _KEEP_LARGE


def return_large_blocks() -> None:
    """Give large tensors back once they are freed. On the heap, small ones would pin them."""
    keep_freed_memory(_KEEP_SMALL)


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, or resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024

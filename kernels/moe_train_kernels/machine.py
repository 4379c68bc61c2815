"""The machine at hand: its cache, its allocator, and how fast it multiplies matrices."""

import ctypes
import functools
import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def cache_root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "moe-train"
    return Path(os.path.expanduser(os.environ.get("MOE_TRAIN_CACHE") or shared))  # noqa: PTH111


def keep_freed_memory(largest: int = 2**27) -> bool:
    """Stop glibc from returning activations to the kernel, only to fault them back in.

    Blocks above `largest` bytes still go back.
    It does nothing, and returns False, without glibc or if a MALLOC_ variable is set.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return False
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, largest):
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that older versions accept
    mallopt(_M_TRIM_THRESHOLD, 8 * largest)
    mallopt(_M_TOP_PAD, largest // 2)  # with more, a larger block would find room in the heap
    return True


def multiplies_bf16() -> bool:
    """Whether this CPU has instructions for it. Without them, torch is many times slower."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of torch's square matrix product, doubling its size until one takes 30 ms."""
    size, best = 128, 0.0
    while True:
        a, out = torch.full((2, size, size), 0.37, dtype=dtype, device=device)
        product = functools.partial(torch.mm, a, a, out=out)
        fastest = min(seconds(product, device) for _ in range(5))
        best = max(best, 2 * size**3 / fastest)
        if fastest > 0.03 or size == 8192:
            return best
        size *= 2

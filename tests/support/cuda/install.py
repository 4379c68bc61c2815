"""Importing this gives the process its device."""

from tests.support.cuda import backend  # noqa: F401  (before torch)

# isort: split
from moe_train.extras import load_bitsandbytes
from tests.support.cuda import fused, graphs, interpreter, kernels, nccl, runtime

# Before there is a device, so that it serves it with its PyTorch kernels and not its CUDA library.
load_bitsandbytes()
for part in (runtime, graphs, fused, kernels, nccl, interpreter):
    part.install()

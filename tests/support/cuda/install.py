"""Importing this gives the process its device."""

from tests.support.cuda import backend  # noqa: F401  (before torch)

# isort: split
from tests.support.cuda import fused, interpreter, kernels, nccl, runtime

for part in (runtime, fused, kernels, nccl, interpreter):
    part.install()

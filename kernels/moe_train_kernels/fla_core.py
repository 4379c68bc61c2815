"""When fla-core's Triton kernels may run. They are an extra, for the linear attention of a GPU."""

import functools
import logging
from importlib.util import find_spec

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

INSTALL = "pip install '.[fla]'"


def may_serve(tensor: Tensor) -> bool:
    """Return whether they are to be tried. Each op then runs a self-check of its own."""
    is_narrow = tensor.dtype in (torch.bfloat16, torch.float16)
    if not (tensor.is_cuda and is_narrow and tensor.numel()) or torch.compiler.is_compiling():
        return False
    return _is_installed()


@functools.cache
def _is_installed() -> bool:
    if find_spec("fla") is None:
        logger.warning("linear attention runs on PyTorch's ops, which is slower; run %s", INSTALL)
        return False
    return True

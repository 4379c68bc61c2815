"""The dtypes an op multiplies and accumulates in."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor


@contextmanager
def on_device_of(tensor: Tensor) -> Iterator[None]:
    """And without autocast. Triton launches on the current GPU, wherever its tensors are."""
    current = torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()
    with current, torch.autocast(tensor.device.type, enabled=False):
        yield


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that `torch.mm` would use for this input, given autocast."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def dot_precision(tensor: Tensor) -> str:
    """How Triton is to multiply fp32 inputs on this tensor's device: as `torch.mm` would."""
    is_tf32 = tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_tf32 else "ieee"


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """At least fp32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where the total may be wider."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right

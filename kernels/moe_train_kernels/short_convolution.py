"""The short causal convolution, with its SiLU, that comes before the gated delta rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, silu

from moe_train_kernels import fla_core, native
from moe_train_kernels.availability import check_on_first_use, noise
from moe_train_kernels.documents import (
    as_one_sequence,
    check_bounds,
    native_documents,
    positions_in_documents,
)
from moe_train_kernels.precision import on_device_of, sum_dtype

_TOKENS_PER_PARTIAL_SUM = 128


def short_convolution(x: Tensor, weight: Tensor, bounds: Tensor | None = None) -> Tensor:
    """Return the SiLU of each channel's convolution, which never looks into another document.

    Args:
        x: [R, L, channels]. The result has its shape and dtype.
        weight: [channels, taps]. The last tap is for the token itself, as in `nn.Conv1d`.
        bounds: of packed documents, as `documents` describes them.
    """
    if x.ndim != 3 or weight.ndim != 2 or len(weight) != x.shape[2] or not weight.shape[1]:
        raise ValueError(f"the weight is {list(weight.shape)}, but x is {list(x.shape)}")
    check_bounds(bounds, x)
    if native.serves(x, weight, dtypes=native.PRODUCT_DTYPES):
        by_distance = weight.float().flip(1).T.contiguous()
        y: Tensor = _NativeConvolution.apply(x.contiguous(), by_distance, bounds)
        return y
    if fla_core.may_serve(x) and not _check_fla(x.device, x.dtype, weight.shape[1]):
        return _in_fla(x, weight, bounds)
    return _in_torch(x, weight, bounds)


def _in_torch(x: Tensor, weight: Tensor, bounds: Tensor | None) -> Tensor:
    taps = weight.shape[1]
    wide = x.to(sum_dtype(x))
    positions = None if bounds is None else positions_in_documents(bounds, x)[..., None]
    padded = pad(wide, (0, 0, taps - 1, 0))
    total = wide * weight[:, -1]
    for tap in range(taps - 1):
        earlier = padded[:, tap : tap + x.shape[1]]
        if positions is not None:
            earlier = earlier.where(positions >= taps - 1 - tap, 0)
        total = total.addcmul(earlier, weight[:, tap])
    return silu(total).to(x.dtype)


def _in_fla(x: Tensor, weight: Tensor, bounds: Tensor | None) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    (joined,) = as_one_sequence(bounds, x.contiguous())
    with on_device_of(x):
        y: Tensor = causal_conv1d(joined, weight, activation="silu", cu_seqlens=bounds)[0]
    return y.view_as(x)


@functools.cache
def _check_fla(device: torch.device, dtype: torch.dtype, taps: int) -> str | None:
    def run(convolve: Callable[..., Tensor]) -> list[Tensor]:
        x, weight, grad = noise(device, dtype, (2, 40, 64), (64, taps), (2, 40, 64))
        bounds = torch.tensor([0, 1, 40, 43, 80], dtype=torch.int32, device=device)
        y = convolve(x.requires_grad_(), weight.requires_grad_(), bounds)
        return [y, *torch.autograd.grad(y, (x, weight), grad)]

    return check_on_first_use(
        "convolution of fla-core", lambda: run(_in_fla), lambda: run(_in_torch), device, dtype
    )


class _NativeConvolution(torch.autograd.Function):
    """Keeps only its inputs. Row n of its weight is for the token n places back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bounds: Tensor | None) -> Tensor:
        taps, channels = weight.shape
        ctx.sizes = *native_documents(bounds, x), channels, taps, x.dtype == torch.bfloat16
        y = torch.empty_like(x)
        native.call("short_convolution", *ctx.sizes, x, weight, y)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        sums = weight.new_zeros(x.shape[:2].numel() // _TOKENS_PER_PARTIAL_SUM + 1, *weight.shape)
        inputs = x, weight, _TOKENS_PER_PARTIAL_SUM, grad.contiguous()
        native.call("short_convolution_backward", *ctx.sizes, *inputs, grad_x, sums)
        return grad_x, sums.sum(0), None

"""The gated RMS norm that comes after the gated delta rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu

from moe_train_kernels import fla_core, native
from moe_train_kernels.availability import check_on_first_use, noise
from moe_train_kernels.precision import on_device_of, sum_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "sigmoid": torch.sigmoid}
_ROWS_PER_PARTIAL_SUM = 64


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, activation: str = "silu"
) -> Tensor:
    """Return the norm of x over its last dimension, times the activation of the gate.

    It computes in at least fp32, and the result has the dtype of x.
    """
    if gate.shape != x.shape or weight.shape != x.shape[-1:]:
        given = [list(tensor.shape) for tensor in (x, gate, weight)]
        raise ValueError(f"the shapes of x, the gate and the weight do not fit: {given}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {list(ACTIVATIONS)}, not {activation!r}")
    if x.dtype == gate.dtype and native.serves(x, gate, weight, dtypes=native.PRODUCT_DTYPES):
        tensors = (tensor.contiguous() for tensor in (x, gate, weight.float()))
        y: Tensor = _NativeNorm.apply(*tensors, float(epsilon), activation == "silu")
        return y
    if fla_core.may_serve(x) and not _check_fla(x.device, x.dtype, activation):
        return _in_fla(x, gate, weight, epsilon, activation)
    return _in_torch(x, gate, weight, epsilon, activation)


def _in_torch(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, activation: str) -> Tensor:
    wide = x.to(sum_dtype(x))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normed * weight * ACTIVATIONS[activation](gate.to(wide.dtype))).to(x.dtype)


def _in_fla(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, activation: str) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    with on_device_of(x):
        y: Tensor = rms_norm_gated(x, gate, weight, None, activation, eps=epsilon)
    return y


@functools.cache
def _check_fla(device: torch.device, dtype: torch.dtype, activation: str) -> str | None:
    def run(norm: Callable[..., Tensor]) -> list[Tensor]:
        *inputs, grad = noise(device, dtype, (10, 3, 24), (10, 3, 24), (24,), (10, 3, 24))
        y = norm(*(tensor.requires_grad_() for tensor in inputs), 1e-6, activation)
        return [y, *torch.autograd.grad(y, inputs, grad)]

    return check_on_first_use(
        "gated norm of fla-core", lambda: run(_in_fla), lambda: run(_in_torch), device, dtype
    )


class _NativeNorm(torch.autograd.Function):
    """Keeps only its inputs: backward finds each row's scale again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, is_silu: bool
    ) -> Tensor:
        ctx.rows = x.shape[:-1].numel()
        ctx.settings = len(weight), is_silu, x.dtype == torch.bfloat16, epsilon
        y = torch.empty_like(x)
        native.call("gated_norm", ctx.rows, *ctx.settings, x, gate, weight, y)
        ctx.save_for_backward(x, gate, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        grads = torch.empty_like(x), torch.empty_like(gate)
        sums = weight.new_zeros(ctx.rows // _ROWS_PER_PARTIAL_SUM + 1, len(weight))
        inputs = x, gate, weight, _ROWS_PER_PARTIAL_SUM, grad.contiguous()
        native.call("gated_norm_backward", ctx.rows, *ctx.settings, *inputs, *grads, sums)
        return *grads, sums.sum(0), None, None

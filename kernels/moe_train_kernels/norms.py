"""RMS norm, alone or with rotary positions, and sums of squares. Fused for fp32 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native

_ROWS_PER_PARTIAL_SUM = 64

Rotation = tuple[Tensor, Tensor]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, rotation: Rotation | None = None) -> Tensor:
    """Over the last dimension, as in transformers' Llama and Qwen.

    With `rotation`, x is [R, L, heads, d] and is then rotated. Its cos and sin are [R or 1, L, d],
    each with two equal halves, and get no gradient.
    """
    if native.serves(x, weight, *(rotation or ())):
        shape = (*x.shape[:2], x.shape[-1])
        cos, sin = (t.expand(shape).contiguous() for t in rotation) if rotation else (None, None)
        fused: Tensor = _RmsNorm.apply(x.contiguous(), weight, cos, sin, epsilon)
        return fused
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    y = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)
    return y if rotation is None else rotate(y, rotation)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * rotation[0][:, :, None] + torch.cat([-second, first], -1) * rotation[1][:, :, None]


def square_sums(rows: Tensor) -> Tensor:
    """[N, W] -> [N], in float64."""
    if native.serves(rows):
        parts = torch.empty(len(rows), torch.get_num_threads(), dtype=torch.float64)
        native.call("square_sums", *rows.shape, rows.contiguous(), parts)
        return parts.sum(1)
    # `sum` adds pairwise, which keeps its precision on long rows. `norm` on a CPU does not.
    return rows.float().square().sum(1).double()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, epsilon: float
    ) -> Tensor:
        if weight.shape != x.shape[-1:]:
            raise ValueError(f"the weight is {list(weight.shape)}, but x is {list(x.shape)}")
        y, scales = torch.empty_like(x), x.new_empty(x.shape[:-1])
        ctx.sizes = scales.numel(), x.shape[-1], 1 if cos is None else x.shape[2]
        native.call(
            "rms_norm", *ctx.sizes, x, weight.contiguous(), cos, sin, float(epsilon), y, scales
        )
        ctx.save_for_backward(x, weight, cos, sin, scales)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *rest = ctx.saved_tensors
        rows, width, _ = ctx.sizes
        grad_x, sums = torch.empty_like(x), x.new_zeros(rows // _ROWS_PER_PARTIAL_SUM + 1, width)
        inputs = x, weight.contiguous(), *rest, grad.contiguous(), _ROWS_PER_PARTIAL_SUM
        native.call("rms_norm_backward", *ctx.sizes, *inputs, grad_x, sums)
        return grad_x, sums.sum(0), None, None, None

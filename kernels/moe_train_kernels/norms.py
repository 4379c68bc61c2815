"""RMS norm, alone or with rotary positions, and sums of squares."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native
from moe_train_kernels.precision import sum_dtype

_ROWS_PER_PARTIAL_SUM = 64

Rotation = tuple[Tensor, Tensor]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, rotation: Rotation | None = None) -> Tensor:
    """Over the last dimension, as in transformers' Llama and Qwen.

    With `rotation`, x is [R, L, heads, d] and is then rotated. Its cos and sin are [R or 1, L, d],
    each with two equal halves, and get no gradient.
    """
    if x.is_cpu and native.serves(weight):  # the result is fp32 either way
        x = x.to(sum_dtype(x))
    if native.serves(x, weight, *(rotation or ())):
        shape = (*x.shape[:2], x.shape[-1])
        cos, sin = (t.expand(shape).contiguous() for t in rotation) if rotation else (None, None)
        fused: Tensor = _RmsNorm.apply(x.contiguous(), weight, cos, sin, epsilon)
        return fused
    if x.is_cuda:
        # torch's kernel takes one dtype, and sums in fp32. Autocast would make x fp32 first.
        with torch.autocast("cuda", enabled=False):
            y = torch.rms_norm(x, x.shape[-1:], weight.to(x.dtype), epsilon)
    else:
        wide = x.to(sum_dtype(x))
        scales = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        y = weight * (wide * scales).to(x.dtype)
    return y if rotation is None else rotate(y, rotation)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part[:, :, None] for part in rotation)
    if x.is_cuda and not torch.compiler.is_compiling():
        rotated: Tensor = _Rotate.apply(x, cos, sin, 1)
        return rotated
    first, second = x.chunk(2, -1)
    rotated = x * cos + torch.cat([-second, first], -1) * sin
    return rotated.to(x.dtype) if x.is_cuda else rotated


class _Rotate(torch.autograd.Function):
    """Three launches each way, where autograd would take five or more: backward turns it back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.turn_back = cos, sin, -direction
        y = torch.mul(x, cos, out=torch.empty_like(x))
        (first, second), half = x.chunk(2, -1), x.shape[-1] // 2
        y[..., :half].addcmul_(second, sin[..., :half], value=-direction)
        y[..., half:].addcmul_(first, sin[..., half:], value=direction)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.turn_back), None, None, None


def square_sums(matrices: Sequence[Tensor]) -> Tensor:
    """Of each row of each matrix, end to end, in float64. They are on one device."""
    if matrices[0].is_cpu:
        return torch.cat(list(map(_square_sums_on_cpu, matrices)))
    norms, single_rows = {}, defaultdict(list)
    for place, matrix in enumerate(matrices):
        if len(matrix) == 1:
            single_rows[matrix.dtype].append(place)
        else:
            norms[place] = torch.linalg.vector_norm(matrix, dim=1, dtype=sum_dtype(matrix))
    for places in single_rows.values():
        rows = [matrices[place] for place in places]
        norms |= zip(places, torch._foreach_norm(rows, 2, sum_dtype(rows[0])), strict=True)
    return torch.cat([norms[place].view(-1) for place in range(len(matrices))]).double().square()


def _square_sums_on_cpu(rows: Tensor) -> Tensor:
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

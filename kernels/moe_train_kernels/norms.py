"""RMS norm, alone or with rotary positions, and sums of squares."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native
from moe_train_kernels.availability import TOLERANCES, check_on_first_use, noise
from moe_train_kernels.precision import on_device_of, sum_dtype
from moe_train_kernels.triton_tilings import most_registers, norm_tile

_ROWS_PER_PARTIAL_SUM = 64
_MOST_PARTIAL_SUMS = 1024  # on a GPU: enough programs to fill it

Rotation = tuple[Tensor, Tensor]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, rotation: Rotation | None = None) -> Tensor:
    """Over the last dimension, as in transformers' Llama and Qwen.

    With `rotation`, x is [R, L, heads, d] and is then rotated. Its cos and sin are [R or 1, L, d],
    each with two equal halves, and get no gradient. A bf16 x then gives a bf16 result, as attention
    takes it, whatever the weight's dtype.
    """
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"the weight is {list(weight.shape)}, but x is {list(x.shape)}")
    if _takes_triton(x):
        return _in_triton(x, weight, epsilon, rotation)
    if x.dtype == torch.float16 and native.serves(weight):  # the result is fp32 either way
        x = x.float()
    if not native.serves(x, weight, *(rotation or ()), dtypes=native.PRODUCT_DTYPES):
        return _in_torch(x, weight, epsilon, rotation)
    cos, sin = _for_each_token(rotation, x) if rotation else (None, None)
    if not torch.is_grad_enabled():
        return _in_native(x.contiguous(), weight, cos, sin, epsilon)
    fused: Tensor = _RmsNorm.apply(x.contiguous(), weight, cos, sin, epsilon)
    return fused


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Apply rotary positions to x [R, L, heads, d], as `rms_norm` does."""
    if _takes_triton(x):
        return _in_triton(x, None, 0.0, rotation)
    if torch.is_grad_enabled() or not native.serves(x, *rotation):
        return _rotate_in_torch(x, rotation)
    y = x.new_empty(x.shape)
    native.call("rotate_heads", *_sizes(x, True), x.contiguous(), *_for_each_token(rotation, x), y)
    return y


def _for_each_token(rotation: Rotation, x: Tensor) -> list[Tensor]:
    return [part.float().expand(*x.shape[:2], x.shape[-1]).contiguous() for part in rotation]


def _sizes(x: Tensor, is_rotated: bool) -> tuple[int, int, int]:
    """Return the rows of x, their width, and how many of them share a position."""
    return x.shape[:-1].numel(), x.shape[-1], x.shape[2] if is_rotated else 1


def _in_native(
    x: Tensor,
    weight: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    epsilon: float,
    scales: Tensor | None = None,
) -> Tensor:
    """Return the norm of a contiguous x. Any `scales` get what each row was multiplied by."""
    is_rotated = cos is not None
    y = x.new_empty(x.shape, dtype=x.dtype if is_rotated else torch.result_type(x, weight))
    inputs = *_numbers(x), *_numbers(weight), cos, sin, float(epsilon)
    native.call("rms_norm", *_sizes(x, is_rotated), *inputs, *_numbers(y), scales)
    return y


def _numbers(tensor: Tensor) -> tuple[Tensor, bool]:
    """Return the arguments of an array that may be fp32 or bf16."""
    return tensor.contiguous(), tensor.dtype == torch.bfloat16


def _in_torch(x: Tensor, weight: Tensor, epsilon: float, rotation: Rotation | None) -> Tensor:
    if x.is_cuda:
        # torch's kernel takes one dtype, and sums in fp32. Autocast would make x fp32 first.
        with torch.autocast("cuda", enabled=False):
            y = torch.rms_norm(x, x.shape[-1:], weight.to(x.dtype), epsilon)
    else:
        wide = x.to(sum_dtype(x))
        scales = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        y = weight * (wide * scales).to(x.dtype)
    if rotation is None:
        return y
    rotated = _rotate_in_torch(y, rotation)
    return rotated.bfloat16() if x.dtype == torch.bfloat16 else rotated


def _rotate_in_torch(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part[:, :, None] for part in rotation)
    first, second = x.chunk(2, -1)
    rotated = x * cos + torch.cat([-second, first], -1) * sin
    return rotated.to(x.dtype) if x.is_cuda else rotated


def _takes_triton(x: Tensor) -> bool:
    """Under `torch.compile`, Inductor fuses the plain operations with their neighbours."""
    if not x.is_cuda or torch.compiler.is_compiling() or x.dtype not in TOLERANCES:
        return False
    return x.numel() > 0 and not check_triton_norm(x.device)


@functools.cache
def check_triton_norm(device: torch.device) -> str | None:
    """Return why the Triton kernels cannot be used, if they cannot."""

    def run(norm: Callable[..., Tensor]) -> list[Tensor]:
        shapes = (2, 5, 3, 24), (24,), (1, 5, 12), (2, 5, 3, 24)
        x, weight, angles, grad = noise(device, torch.float32, *shapes)
        angles = angles.repeat(1, 1, 2)
        y = norm(x.requires_grad_(), weight.requires_grad_(), 1e-6, (angles.cos(), angles.sin()))
        return [y, *torch.autograd.grad(y, (x, weight), grad)]

    return check_on_first_use(
        "Triton norm", lambda: run(_in_triton), lambda: run(_in_torch), device, torch.float32
    )


def _in_triton(
    x: Tensor, weight: Tensor | None, epsilon: float, rotation: Rotation | None
) -> Tensor:
    cos = sin = None
    if rotation:
        rows, length, _, width = x.shape
        if any(part.shape not in ((rows, length, width), (1, length, width)) for part in rotation):
            raise ValueError(f"cos and sin do not suit x, which is {list(x.shape)}")
        cos, sin = (part.contiguous() for part in torch.broadcast_tensors(*rotation))
    if weight is not None:
        weight = weight.contiguous()
    y: Tensor = _TritonNorm.apply(x.contiguous(), weight, cos, sin, float(epsilon))
    return y


class _TritonNorm(torch.autograd.Function):
    """Keeps only its input: backward finds each row's scale again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        cos: Tensor | None,
        sin: Tensor | None,
        epsilon: float,
    ) -> Tensor:
        from moe_train_kernels.triton_norms import norm_forward

        width = x.shape[-1]
        rows = x.numel() // width
        heads, positions = (1, 1) if cos is None else (x.shape[2], cos.numel() // width)
        m, n, warps = norm_tile(width)
        ctx.tiles = -(-rows // m)
        ctx.sizes = rows, heads, positions, epsilon
        ctx.options = {
            "WIDTH": width,
            "BM": m,
            "BN": n,
            "num_warps": warps,
            "maxnreg": most_registers(warps),
        }
        y = torch.empty_like(x)
        with on_device_of(x):
            norm_forward[(ctx.tiles,)](x, weight, cos, sin, y, *ctx.sizes, **ctx.options)
        ctx.save_for_backward(None if weight is None else x, weight, cos, sin)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from moe_train_kernels.triton_norms import norm_backward

        grad = grad.contiguous()
        grad_x = torch.empty_like(grad)
        programs = min(ctx.tiles, _MOST_PARTIAL_SUMS)
        sums = None
        if ctx.needs_input_grad[1]:
            sums = grad.new_empty(programs, grad.shape[-1], dtype=torch.float32)
        tensors = *ctx.saved_tensors, grad, grad_x, sums
        with on_device_of(grad):
            norm_backward[(programs,)](*tensors, *ctx.sizes, **ctx.options)
        return grad_x, None if sums is None else sums.sum(0), None, None, None


def square_sums(matrices: Sequence[Tensor]) -> Tensor:
    """Of each row of each matrix, end to end, in float64. They are on one device."""
    if native.serves(*matrices, dtypes=native.PRODUCT_DTYPES):
        return _square_sums_in_native([matrix.contiguous() for matrix in matrices])
    if matrices[0].is_cpu:
        # `sum` adds pairwise, which keeps its precision on long rows. `norm` on a CPU does not.
        return torch.cat([matrix.float().square().sum(1) for matrix in matrices]).double()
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


def _square_sums_in_native(matrices: list[Tensor]) -> Tensor:
    spans = [(x.data_ptr(), x.dtype == torch.bfloat16, *x.shape) for x in matrices]
    rows = sum(matrix.shape[0] for matrix in matrices)
    parts = torch.empty(rows, torch.get_num_threads(), dtype=torch.float64, device="cpu")
    native.call("square_sums", len(spans), torch.tensor(spans, device="cpu"), parts)
    return parts.sum(1)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None, epsilon: float
    ) -> Tensor:
        scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
        y = _in_native(x, weight, cos, sin, epsilon, scales)
        ctx.sizes = _sizes(x, cos is not None)
        ctx.save_for_backward(x, weight, cos, sin, scales)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin, scales = ctx.saved_tensors
        rows, width, _ = ctx.sizes
        grad_x = torch.empty_like(x)
        sums = x.new_zeros(rows // _ROWS_PER_PARTIAL_SUM + 1, width, dtype=torch.float32)
        inputs = *_numbers(x), *_numbers(weight), cos, sin, scales, *_numbers(grad)
        native.call("rms_norm_backward", *ctx.sizes, *inputs, _ROWS_PER_PARTIAL_SUM, grad_x, sums)
        return grad_x, sums.sum(0), None, None, None

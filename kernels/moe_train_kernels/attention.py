"""Causal attention within packed documents, in C++ on a CPU. It computes in fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native
from moe_train_kernels.precision import sum_dtype


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """Queries and the result are [R, L, heads, d], and keys and values [R, L, kv_heads, d].

    `positions` [R, L] start at 0 in each row, and again with each document.
    """
    rows, length, heads, size = queries.shape
    fits = keys.shape == values.shape == (rows, length, keys.shape[2], size)
    if not (fits and positions.shape == (rows, length) and heads % keys.shape[2] == 0):
        given = [list(tensor.shape) for tensor in (queries, keys, values, positions)]
        raise ValueError(f"the shapes of queries, keys, values and positions do not fit: {given}")
    if not native.serves(queries.new_empty(0, dtype=sum_dtype(queries))):
        raise ValueError("packed_attention needs at most fp32 on a CPU, and the C++ kernels")
    tensors = (x.contiguous() for x in (queries, keys, values, positions.long()))
    output: Tensor = _PackedAttention.apply(*tensors, float(scale))
    return output


def native_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """With the arguments of `varlen.torch_attention`, for documents that fit in any window."""
    if window and window < longest:
        raise ValueError(f"it has no sliding window, and {longest} tokens do not fit in {window}")
    positions = torch.arange(len(queries)) - bounds[:-1].repeat_interleave(bounds.diff())
    q, k, v, at = (x.unflatten(0, (-1, longest)) for x in (queries, keys, values, positions))
    return packed_attention(q, k, v, at, scale or queries.shape[2] ** -0.5).flatten(0, 1)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
    ) -> Tensor:
        ctx.sizes, ctx.scale = (positions.numel(), queries.shape[2], *keys.shape[2:]), scale
        inputs = [x.float() for x in (queries, keys, values)]
        output, log_sums = torch.empty_like(inputs[0]), inputs[0].new_empty(queries.shape[:3])
        native.call("attention", *ctx.sizes, *inputs, positions, scale, output, log_sums)
        output = output.to(queries.dtype)
        ctx.save_for_backward(positions, queries, keys, values, output, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positions, *saved = ctx.saved_tensors
        wide = [x.float().contiguous() for x in (*saved, grad)]
        grads = [torch.zeros_like(tensor) for tensor in wide[:3]]
        arguments = *wide[:3], positions, ctx.scale, *wide[3:], *grads
        native.call("attention_backward", *ctx.sizes, *arguments)
        return *grads, None, None

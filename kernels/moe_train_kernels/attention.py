"""Causal attention within packed documents, in C++ for fp32 on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native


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
    if not native.serves(queries, keys, values):
        raise ValueError("packed_attention needs fp32 tensors on a CPU, and the C++ kernels")
    tensors = (x.contiguous() for x in (queries, keys, values, positions.long()))
    output: Tensor = _PackedAttention.apply(*tensors, float(scale))
    return output


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
    ) -> Tensor:
        ctx.sizes, ctx.scale = (positions.numel(), queries.shape[2], *keys.shape[2:]), scale
        output, log_sums = torch.empty_like(queries), queries.new_empty(queries.shape[:3])
        native.call(
            "attention", *ctx.sizes, queries, keys, values, positions, scale, output, log_sums
        )
        ctx.save_for_backward(queries, keys, values, positions, output, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log_sums = ctx.saved_tensors
        grads = [torch.zeros_like(tensor) for tensor in inputs[:3]]
        kept = output, log_sums, grad.contiguous()
        native.call("attention_backward", *ctx.sizes, *inputs, ctx.scale, *kept, *grads)
        return *grads, None, None

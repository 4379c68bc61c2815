"""Attention in C++ on a CPU, within packed documents or over a cache. Its sums are fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_train_kernels import native
from moe_train_kernels.machine import multiplies_bf16
from moe_train_kernels.precision import product_dtype, sum_dtype


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Queries and the result are [R, L, heads, d], and keys and values [R, L, kv_heads, d].

    Args:
        positions: [R, L]. They start at 0 in each row, and again with each document.
        window: how many tokens each one sees, itself included.
        sinks: [heads]. Each is one more score in its head's softmax, whose value is zero.
    """
    rows, length, heads, size = queries.shape
    fits = keys.shape == values.shape == (rows, length, keys.shape[2], size)
    if not (fits and positions.shape == (rows, length) and heads % keys.shape[2] == 0):
        given = [list(tensor.shape) for tensor in (queries, keys, values, positions)]
        raise ValueError(f"the shapes of queries, keys, values and positions do not fit: {given}")
    return _attend(queries, keys, values, positions, None, scale, window, sinks)


def native_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None = None,
    window: int | None = None,
    query_bounds: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """With the arguments of `varlen.torch_attention`, and the sinks of `packed_attention`."""
    positions = torch.arange(len(keys)) - bounds[:-1].repeat_interleave(bounds.diff())
    scale = scale or queries.shape[2] ** -0.5
    if query_bounds is not None:
        _check_queries(queries, keys, values, bounds, query_bounds)
        tensors = queries[None], keys[None], values[None], positions[None]
        return _attend(*tensors, query_bounds.long().contiguous(), scale, window, sinks)[0]
    q, k, v, at = (x.unflatten(0, (-1, longest)) for x in (queries, keys, values, positions))
    return packed_attention(q, k, v, at, scale, window, sinks).flatten(0, 1)


def _check_queries(
    queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, query_bounds: Tensor
) -> None:
    """Refuse what would take the kernel outside a tensor."""
    count, heads, size = queries.shape
    fits = keys.shape == values.shape and keys.shape[2] == size and heads % keys.shape[1] == 0
    if not (fits and bounds.shape == query_bounds.shape):
        given = [list(tensor.shape) for tensor in (queries, keys, values, bounds, query_bounds)]
        raise ValueError(f"the shapes of queries, keys, values and bounds do not fit: {given}")
    counts = query_bounds.diff()
    covers_all = bounds[0] == query_bounds[0] == 0 and query_bounds[-1] == count
    if not (covers_all and ((counts > 0) & (counts <= bounds.diff())).all()):
        raise ValueError("each document needs at least one query, and at most one for each key")


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    query_bounds: Tensor | None,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    if window is not None and window < 0:
        raise ValueError(f"a window cannot be negative: {window}")
    if sinks is not None and (sinks.shape != queries.shape[2:3] or not sinks.is_cpu):
        raise ValueError(
            f"{queries.shape[2]} heads need a sink each, on a CPU: {list(sinks.shape)}"
        )
    if not native.serves(queries.new_empty(0, dtype=sum_dtype(queries))):
        raise ValueError("packed_attention needs at most fp32 on a CPU, and the C++ kernels")
    heads = (x.to(product_dtype(queries)) for x in (queries, keys, values))
    tensors = (x.contiguous() for x in (*heads, positions.long()))
    sinks = None if sinks is None else sinks.float().contiguous()
    window = min(window or keys.shape[1], keys.shape[1])
    output: Tensor = _PackedAttention.apply(*tensors, query_bounds, float(scale), window, sinks)
    return output


def slot_attention(
    queries: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """Return [S, 1, heads, dv]: the attention of one query over each of a cache's S slots.

    It has no gradient. Each tensor is fp32 or bf16, and the result has the dtype of the queries.

    Args:
        queries: [S, heads, 1, d].
        keys: [S, kv_heads, places, d].
        values: [S, kv_heads, places, dv], in the dtype of the keys.
        lengths: [S], each at least 1. A query sees that many of its slot's first places, or all of
            them if it has fewer, as the ring of a sliding window may.
    """
    slots, heads, _, size = queries.shape
    _, kv_heads, places, value_size = values.shape
    expected = (slots, heads, 1, size), (slots, kv_heads, places, size), (slots,)
    fits = (queries.shape, keys.shape, lengths.shape) == expected and len(values) == slots
    if not (fits and places and heads % kv_heads == 0):
        given = [list(tensor.shape) for tensor in (queries, keys, values, lengths)]
        raise ValueError(f"the shapes of queries, keys, values and lengths do not fit: {given}")
    is_served = native.serves(queries, keys, values, dtypes=native.PRODUCT_DTYPES)
    if not (is_served and keys.dtype == values.dtype and lengths.is_cpu):
        raise ValueError(
            "slot_attention needs the C++ kernels, and fp32 or bf16 on a CPU, "
            "with one dtype for keys and values"
        )
    output = queries.new_empty(slots, 1, heads, value_size)
    sizes = slots, heads, kv_heads, places, size, value_size
    are_bf16 = (tensor.dtype == torch.bfloat16 for tensor in (queries, keys))
    tensors = (tensor.contiguous() for tensor in (queries, keys, values, lengths.long()))
    native.call("slot_attention", *sizes, *are_bf16, *tensors, float(scale), output)
    return output


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        query_bounds: Tensor | None,
        scale: float,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        is_bf16 = queries.dtype == torch.bfloat16 and multiplies_bf16()
        ctx.dtype = torch.bfloat16 if is_bf16 else torch.float32
        ctx.sizes = is_bf16, positions.numel(), queries.shape[2], *keys.shape[2:], window
        ctx.scale = scale
        inputs = [x.to(ctx.dtype) for x in (queries, keys, values)]
        output = torch.empty_like(inputs[0])
        log_sums = queries.new_empty(queries.shape[:3], dtype=torch.float32)
        native.call(
            "attention",
            *ctx.sizes,
            *inputs,
            positions,
            query_bounds,
            scale,
            sinks,
            output,
            log_sums,
        )
        output = output.to(queries.dtype)
        ctx.save_for_backward(
            positions, query_bounds, sinks, queries, keys, values, output, log_sums
        )
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positions, query_bounds, sinks, *saved, log_sums = ctx.saved_tensors
        *inputs, output, grad = (x.to(ctx.dtype).contiguous() for x in (*saved, grad))
        grads = [torch.empty_like(tensor) for tensor in inputs]
        results = output, log_sums, grad
        arguments = *inputs, positions, query_bounds, ctx.scale, *results, *grads
        native.call("attention_backward", *ctx.sizes, *arguments)
        grad_sinks = _grad_of_sinks(sinks, *results) if ctx.needs_input_grad[7] else None
        return *grads, None, None, None, None, grad_sinks


def _grad_of_sinks(sinks: Tensor, output: Tensor, log_sums: Tensor, grad: Tensor) -> Tensor:
    """A sink only takes its share of the softmax away from the output."""
    shares = (sinks - log_sums).exp()  # [R, L, heads]
    return -(shares * (output.float() * grad).sum(-1)).sum((0, 1))

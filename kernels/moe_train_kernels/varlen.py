"""Causal attention within packed documents on a GPU, given their boundaries."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from moe_train_kernels.availability import noise, self_check


def torch_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None = None,
    window: int | None = None,
    query_bounds: Tensor | None = None,
) -> Tensor:
    """On torch's own FlashAttention. Queries and the result are [T, heads, d], in 16 bits.

    Args:
        bounds: [D + 1] in int32: where each document starts, and T.
        longest: at least the length of any document.
        window: how many tokens each one sees, itself included.
        query_bounds: [D + 1] in int32, if the documents have queries only for their last tokens:
            where each one's start, and their end. `bounds` are then those of the keys and values.
    """
    from torch.nn.attention.varlen import varlen_attn

    sizes = bounds if query_bounds is None else query_bounds, bounds, longest, longest
    sides = window - 1 if window else -1, 0
    shared: dict[str, Any] = {"enable_gqa": True} if _needs_enable_gqa() else {}
    output: Any = varlen_attn(
        queries, keys, values, *sizes, scale=scale, window_size=sides, **shared
    )
    return output


@torch.compiler.assume_constant_result
def _needs_enable_gqa() -> bool:
    """torch 2.11 has no such argument, and takes fewer key heads than query heads without it."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def flash_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None = None,
    window: int | None = None,
    query_bounds: Tensor | None = None,
) -> Tensor:
    """The same on flash-attn."""
    from flash_attn import flash_attn_varlen_func

    sizes = bounds if query_bounds is None else query_bounds, bounds, longest, longest
    output: Tensor = flash_attn_varlen_func(
        *(queries, keys, values, *sizes),
        softmax_scale=scale,
        causal=True,
        window_size=(window - 1, 0) if window else (-1, -1),
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return output


def why_unsuited(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """By the limits of FlashAttention, which both kernels are."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or more"
    if dtype not in (torch.bfloat16, torch.float16):
        return "it needs bf16 or fp16"
    if head_size % 8 or head_size > 256:
        return f"it needs a head size that is a multiple of 8 and at most 256, not {head_size}"
    return None


@functools.cache
def check_attention(
    kernel: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, head_size: int
) -> str | None:
    """Why the kernel cannot be used, if it cannot.

    It is tried with shared key heads, with a window, and with fewer queries than keys.
    """
    if reason := why_unsuited(device, dtype, head_size):
        return reason
    *inputs, grad = noise(device, dtype, *((40, heads, head_size) for heads in (4, 2, 2, 4)))
    bounds = torch.tensor([0, 1, 30, 40], dtype=torch.int32, device=device)
    query_bounds = torch.tensor([0, 1, 12, 22], dtype=torch.int32, device=device)

    @torch.enable_grad()
    def run(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        own = [x.detach().to(dtype).requires_grad_() for x in inputs]
        outputs = [attend(*own, bounds, 32, 0.1, window) for window in (None, 7)]
        fewer = own[0][:22], *own[1:]
        outputs += [attend(*fewer, bounds, 32, 0.1, window, query_bounds) for window in (None, 7)]
        upstream = [grad[: len(output)].to(dtype) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, own, upstream)]

    return self_check(
        lambda: run(kernel, dtype), lambda: run(_masked, torch.float32), device, dtype
    )


def _masked(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Tensor,
    _: int,
    scale: float,
    window: int | None,
    query_bounds: Tensor | None = None,
) -> Tensor:
    query_bounds = bounds if query_bounds is None else query_bounds
    places = torch.arange(len(keys), device=keys.device, dtype=bounds.dtype)
    documents = torch.searchsorted(bounds, places, right=True)
    query_documents = torch.searchsorted(query_bounds, places[: len(queries)], right=True)
    # A document's last query belongs to its last key.
    query_places = places[: len(queries)] + (bounds - query_bounds)[query_documents]
    back = query_places[:, None] - places
    seen = (query_documents[:, None] == documents) & (back >= 0) & (back < (window or len(places)))
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    output = scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)

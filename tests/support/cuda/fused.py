"""Kernels that only CUDA has, with their limits and their numbers of launches."""

from itertools import pairwise

import torch

from tests.support.cuda.graphs import capturable
from tests.support.cuda.ledger import note_launch, note_product
from tests.support.cuda.runtime import properties
from tests.support.cuda.tensors import on_device, on_host

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def install():
    for name, kernel in {
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
        "_flash_attention_forward": _flash,
        "_flash_attention_backward": _flash_backward,
        "_grouped_mm": _grouped_mm,
        "addmm.dtype_out": _widening_addmm,
    }.items():
        _library.impl(name, capturable(kernel), "CUDA")
    _library.impl("scaled_dot_product_attention", _sdpa, "AutogradCUDA")


def _rms_norm(x, shape, weight, epsilon):
    note_launch("_fused_rms_norm")
    wide, weight = on_host(x).float(), 1 if weight is None else on_host(weight).float()
    scales = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return on_device(((wide * scales * weight).to(x.dtype), scales))


def _rms_norm_backward(grad, x, shape, scales, weight, wanted):
    note_launch("_fused_rms_norm_backward", sum(wanted))
    dtype = x.dtype
    grad, x, scales = (t.float() for t in on_host([grad, x, scales]))
    weight = 1 if weight is None else on_host(weight).float()
    unit, scaled = x * scales, grad * weight
    grad_x = scales * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    grad_weight = (grad * unit).flatten(0, -2).sum(0).to(dtype) if wanted[1] else None
    return on_device((grad_x.to(dtype), grad_weight))


def _sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The CPU's fused kernel stands for CUDA's, as one launch each way."""
    mask = attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, q.new_full((), -torch.inf))
    if dropout_p or q.shape[-1] != v.shape[-1] or (mask is not None and mask.requires_grad):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        unfused = aten._scaled_dot_product_attention_math
        return unfused(q, k, v, mask, dropout_p, is_causal, **options)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def _attention_weights(q, k, bounds, key_bounds, longest, causal, scale=None, **window):
    """[heads, queries, keys] from [T, heads, d], after FlashAttention's own checks.

    As there, a mask is aligned so that a document's last query belongs to its last key.
    """
    if properties.major < 8:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if q.dtype == torch.float32 or k.dtype != q.dtype:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if q.shape[2] % 8 or q.shape[2] > 256:
        raise RuntimeError("head_size must be a multiple of 8, and at most 256")
    are_int32 = all(x.is_cuda and x.dtype == torch.int32 for x in (bounds, key_bounds))
    if not (are_int32 and q.stride(2) == k.stride(2) == 1):
        raise RuntimeError("cu_seqlens must be int32 on the GPU, and last dimensions contiguous")
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    left, right = window.get("window_size_left"), 0 if causal else window.get("window_size_right")
    spans = (pairwise(on_host(x).tolist()) for x in (bounds, key_bounds))
    for (start, stop), (first_key, last_key) in zip(*spans, strict=True):
        own = seen[start : min(stop, start + longest), first_key:last_key].fill_(True)
        shift = (last_key - first_key) - (stop - start)
        if left not in (None, -1):
            own.triu_(shift - left)
        if right not in (None, -1):
            own.tril_(shift + right)
    scores = _by_head(q, q) @ _by_head(k, q).mT * (scale or q.shape[2] ** -0.5)
    return scores.where(seen, -torch.inf).softmax(2)


def _by_head(tensor, q):
    heads = on_host(tensor).float().transpose(0, 1)
    return heads.repeat_interleave(q.shape[1] // len(heads), 0)


def _flash(q, k, v, bounds, key_bounds, longest, _, dropout, causal, debug, **options):
    note_launch("_flash_attention_forward")
    weights = _attention_weights(q, k, bounds, key_bounds, longest, causal, **options)
    output = (weights @ _by_head(v, q)).transpose(0, 1).contiguous().to(q.dtype)
    state = torch.zeros(2, dtype=torch.uint64)
    return on_device((output, torch.zeros(weights.shape[:2]), state, state, torch.zeros(0)))


def _flash_backward(
    grad, q, k, v, output, sums, bounds, key_bounds, longest, _, dropout, causal, *states, **options
):
    note_launch("_flash_attention_backward")
    weights = _attention_weights(q, k, bounds, key_bounds, longest, causal, **options)
    grad = _by_head(grad, q)
    slopes = grad @ _by_head(v, q).mT
    slopes = weights * (slopes - (weights * slopes).sum(2, keepdim=True))
    slopes *= options.get("scale") or q.shape[2] ** -0.5
    grads = slopes @ _by_head(k, q), slopes.mT @ _by_head(q, q), weights.mT @ grad
    summed = (
        g.unflatten(0, (x.shape[1], -1)).sum(1) for g, x in zip(grads, (q, k, v), strict=True)
    )
    return on_device(tuple(g.transpose(0, 1).contiguous().to(q.dtype) for g in summed))


def _grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """One kernel for bf16 on sm_90 and sm_100. Elsewhere torch loops over the groups."""
    if a.data_ptr() % 16 or b.data_ptr() % 16:
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    if a.dtype != torch.bfloat16 or properties.major not in (9, 10):
        return aten._grouped_mm.default.redispatch(_CPU, a, b, offs, bias, out_dtype)
    if len(offs) >= 1024:
        raise RuntimeError("Can't process more than 1024 groups")
    note_launch("_grouped_mm")
    note_product(a.dtype)
    a, b, ends = on_host([a, b, offs])
    result = aten._grouped_mm(a, b, ends)
    # What no group covers is never written.
    if b.ndim == 3:
        result[ends[-1] :] = torch.nan
    else:
        result[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
    return on_device(result)


def _widening_addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    if not (a.dtype == b.dtype and total.dtype == out.dtype == out_dtype == torch.float32):
        raise RuntimeError("addmm's out_dtype is for 16-bit matrices and an fp32 result")
    note_launch("addmm")
    note_product(a.dtype)
    wide = (tensor.float() for tensor in on_host([total, a, b]))
    on_host(out).copy_(torch.addmm(*wide, beta=beta, alpha=alpha))
    return out

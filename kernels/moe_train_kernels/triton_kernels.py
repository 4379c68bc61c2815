"""The Triton kernels of the expert op and the loss. S = T * K sorted slots; tensors are contiguous.

No kernel waits for the host or uses an atomic. A grid has room for the most tiles that any routing
could need, and each program finds its expert in `bounds`, or finds that it has nothing to do.
With a RANK above 0, a product also gains `thin` [S, RANK] times its expert's part of `factors`.
`V` is the experts' `Variant`, and `F` the `TileFormat` of a quantised matrix, or None.
"""

import triton
import triton.language as tl

from moe_train_kernels.triton_activations import gate_curve, up_curve
from moe_train_kernels.triton_formats import quantized_product, right_tile


@triton.jit
def locate(bounds, experts, columns, BLOCK_E: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """This program's expert, slots and column tile. Neighbours share slots, and so share cache."""
    tile = tl.program_id(0) // tl.cdiv(columns, BN)
    numbers = tl.arange(0, BLOCK_E)
    starts = tl.load(bounds + numbers, mask=numbers < experts, other=0)
    stops = tl.load(bounds + numbers + 1, mask=numbers < experts, other=0)
    tiles = (stops - starts + BM - 1) // BM
    ends = tl.cumsum(tiles, 0)
    expert = tl.sum((ends <= tile).to(tl.int64), 0)
    first = tl.sum(tl.where(numbers == expert, starts + (tile - ends + tiles) * BM, 0), 0)
    slots = first + tl.arange(0, BM)
    filled = slots < tl.sum(tl.where(numbers == expert, stops, 0), 0)
    return expert, slots, filled, tl.program_id(0) % tl.cdiv(columns, BN)


@triton.jit
def _product(rows, filled, matrix, step, inside, depth, BK: tl.constexpr, PRECISION: tl.constexpr):
    """`rows` [BM] and `matrix` [BN] point at the starts of A's rows and of B's columns."""
    total = tl.zeros((rows.shape[0], matrix.shape[0]), tl.float32)
    for start in range(0, depth, BK):
        k = start + tl.arange(0, BK)
        a = tl.load(rows[:, None] + k[None, :], filled[:, None] & (k < depth)[None, :], 0.0)
        b = tl.load(
            matrix[None, :] + k[:, None] * step, (k < depth)[:, None] & inside[None, :], 0.0
        )
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def _adapt(total, rows, filled, factor, step, inside, RANK: tl.constexpr, PRECISION: tl.constexpr):
    """Adds a product of depth RANK, a multiple of 16. The arguments are as for `_product`."""
    for start in tl.static_range(0, RANK, 16):
        k = start + tl.arange(0, 16)
        a = tl.load(rows[:, None] + k[None, :], filled[:, None], 0.0)
        b = tl.load(factor[None, :] + k[:, None] * step, inside[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def gate_up_forward(
    hidden, weights, gate_up, bias, order, bounds, projected, activation,
    experts, top_k, width, inner, thin, factors, RANK: tl.constexpr,
    V: tl.constexpr, F: tl.constexpr, BLOCK_E: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """H = X[token] W1' + b, gathering in the load, and s activate(H) in the epilogue."""
    expert, slots, filled, tile = locate(bounds, experts, inner, BLOCK_E, BM, BN)
    if expert < experts:
        j = tile * BN + tl.arange(0, BN)
        # H's columns c are the gates, with any ups `inner` further on, or are the pairs themselves.
        APART: tl.constexpr = V.gated and not V.interleaved
        SPAN: tl.constexpr = 2 if V.interleaved else 1
        c, outputs = tile * BN * SPAN + tl.arange(0, BN * SPAN), inner * (2 if V.gated else 1)
        used = c < inner * SPAN
        original = tl.load(order + slots, filled, 0)
        rows = hidden + original // top_k * width
        c_step, k_step = (1, outputs) if V.transposed else (width, 1)
        gates = gate_up + (expert * outputs * width if F is None else expert * F.size)
        ups = gates + inner * c_step  # of a plain matrix
        # The adapter first: after the loop, it would spill registers.
        u, b = thin + slots * RANK, factors + expert * outputs * RANK + c * RANK
        zeros = tl.zeros((BM, BN * SPAN), tl.float32)
        gate = _adapt(zeros, u, filled, b, 1, used, RANK, PRECISION)
        if APART:
            up = _adapt(zeros, u, filled, b + inner * RANK, 1, used, RANK, PRECISION)
        for start in range(0, width, BK):
            k = start + tl.arange(0, BK)
            x = tl.load(rows[:, None] + k[None, :], filled[:, None] & (k < width)[None, :], 0.0)
            at = c[None, :] * c_step + k[:, None] * k_step  # in 32 bits, which saves registers
            inside = (k < width)[:, None] & used[None, :]
            if F is None:
                w = tl.load(gates + at, inside, 0.0)
            else:
                w = right_tile(gates, start, tile * BN * SPAN, F, BK, BN * SPAN, x.dtype)
            gate = tl.dot(x, w, gate, input_precision=PRECISION)
            if APART:
                if F is None:
                    w = tl.load(ups + at, inside, 0.0)
                else:
                    w = right_tile(gates, start, inner + tile * BN, F, BK, BN, x.dtype)
                up = tl.dot(x, w, up, input_precision=PRECISION)
        kept = projected + slots[:, None] * outputs + c[None, :]
        if V.biased:
            gate += tl.load(bias + expert * outputs + c, used, 0.0)[None, :]
        tl.store(kept, gate, filled[:, None] & used[None, :])
        if APART:
            if V.biased:
                up += tl.load(bias + expert * outputs + inner + c, used, 0.0)[None, :]
            tl.store(kept + inner, up, filled[:, None] & used[None, :])
        if V.interleaved:
            gate, up = tl.split(tl.reshape(gate, (BM, BN, 2)))
        value, _ = gate_curve(gate, V)
        if V.gated:
            value *= up_curve(up, V)[0]
        scale = tl.load(weights + original, filled, 0.0).to(tl.float32)[:, None]
        written = filled[:, None] & (j < inner)[None, :]
        tl.store(activation + slots[:, None] * inner + j[None, :], value * scale, written)


@triton.jit
def down_backward(
    grad, weights, down, projected, order, bounds, grad_projected, activation, grad_scales,
    experts, top_k, width, inner, thin, factors, RANK: tl.constexpr,
    V: tl.constexpr, F: tl.constexpr, BLOCK_E: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """G = dOut[token] W2, and from it dH, s activate(H) and this column tile's part of ds."""
    expert, slots, filled, tile = locate(bounds, experts, inner, BLOCK_E, BM, BN)
    if expert < experts:
        j = tile * BN + tl.arange(0, BN)
        original = tl.load(order + slots, filled, 0)
        rows = grad + original // top_k * width
        if F is None:
            j_step, k_step = (width, 1) if V.transposed else (1, inner)
            columns = down + expert * width * inner + j * j_step
            g = _product(rows, filled, columns, k_step, j < inner, width, BK, PRECISION)
        else:
            matrix = down + expert * F.size
            g = quantized_product(rows, filled, matrix, tile * BN, width, F, BN, BK, PRECISION)
        rows, columns = thin + slots * RANK, factors + expert * RANK * inner + j
        g = _adapt(g, rows, filled, columns, inner, j < inner, RANK, PRECISION)
        SPAN: tl.constexpr = 2 if V.interleaved else 1
        c = tile * BN * SPAN + tl.arange(0, BN * SPAN)
        used = filled[:, None] & (c < inner * SPAN)[None, :]
        at = slots[:, None] * (2 if V.gated else 1) * inner + c[None, :]
        gate = tl.load(projected + at, used, 0.0).to(tl.float32)
        if V.interleaved:
            gate, up = tl.split(tl.reshape(gate, (BM, BN, 2)))
        elif V.gated:
            up = tl.load(projected + at + inner, used, 0.0).to(tl.float32)
        scale = tl.load(weights + original, filled, 0.0).to(tl.float32)[:, None]
        gate, gate_slope = gate_curve(gate, V)
        up, up_slope = up_curve(up, V) if V.gated else (1.0, 0.0)
        part = tl.sum(g * gate * up, 1)
        tl.store(grad_scales + original * tl.cdiv(inner, BN) + tile, part, filled)
        inside = filled[:, None] & (j < inner)[None, :]
        tl.store(activation + slots[:, None] * inner + j[None, :], scale * gate * up, inside)
        grad_gate, grad_up = scale * g * up * gate_slope, scale * g * gate * up_slope
        if V.interleaved:
            tl.store(grad_projected + at, tl.interleave(grad_gate, grad_up), used)
        else:
            tl.store(grad_projected + at, grad_gate, used)
            if V.gated:
                tl.store(grad_projected + at + inner, grad_up, used)


@triton.jit
def rows_product(
    inputs, matrices, bounds, outputs, experts, depth, width, depth_step, width_step,
    thin, factors, RANK: tl.constexpr,
    F: tl.constexpr, BLOCK_E: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """[S, depth] times each slot's expert's [depth, width]. `factors` is [E, RANK, width]."""
    expert, slots, filled, tile = locate(bounds, experts, width, BLOCK_E, BM, BN)
    if expert < experts:
        j = tile * BN + tl.arange(0, BN)
        rows = inputs + slots * depth
        if F is None:
            columns = matrices + expert * depth * width + j * width_step
            total = _product(rows, filled, columns, depth_step, j < width, depth, BK, PRECISION)
        else:
            matrix = matrices + expert * F.size
            total = quantized_product(rows, filled, matrix, tile * BN, depth, F, BN, BK, PRECISION)
        rows, columns = thin + slots * RANK, factors + expert * RANK * width + j
        total = _adapt(total, rows, filled, columns, width, j < width, RANK, PRECISION)
        written = filled[:, None] & (j < width)[None, :]
        tl.store(outputs + slots[:, None] * width + j[None, :], total, written)


@triton.jit
def weight_product(
    lefts, rights, bounds, modes, outputs, inner, width, inner_step, width_step,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """For each expert, its rows of [S, inner], transposed, times its rows of [S, width].

    The caller gathers both: a gather in the loop would leave it two pipeline stages.
    """
    expert = tl.program_id(1).to(tl.int64)
    i = tl.program_id(0) // tl.cdiv(width, BN) * BM + tl.arange(0, BM)
    j = tl.program_id(0) % tl.cdiv(width, BN) * BN + tl.arange(0, BN)
    mode = tl.load(modes + expert)  # 0 skips, 1 writes and 2 adds
    if mode == 0:
        return
    first, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    count, k = (stop - first).to(tl.int32), tl.arange(0, BK)
    left = lefts + first * inner + (k[None, :] * inner + i[:, None])
    right = rights + first * width + (k[:, None] * width + j[None, :])
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, count, BK):
        filled = k < count - start
        a = tl.load(left, (i < inner)[:, None] & filled[None, :], 0.0)
        b = tl.load(right, filled[:, None] & (j < width)[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left, right = left + BK * inner, right + BK * width
    at = outputs + expert * inner * width + i[:, None] * inner_step + j[None, :] * width_step
    inside = (i < inner)[:, None] & (j < width)[None, :]
    if mode == 2:
        total += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, total, inside)


@triton.jit
def sum_by_token(
    rows, positions, bounds, outputs, experts, tokens, top_k, width,
    BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Each token gathers and adds its slots' rows, in slot order."""
    i = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    j = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    first, stop = tl.load(bounds), tl.load(bounds + experts)
    total = tl.zeros((BM, BN), tl.float32)
    for slot in range(top_k):
        position = tl.load(positions + i * top_k + slot, i < tokens, -1)
        inside = (j < width) & (position >= first) & (position < stop)
        total += tl.load(rows + position * width + j, inside, 0.0).to(tl.float32)
    tl.store(outputs + i * width + j, total, (i < tokens) & (j < width))


@triton.jit
def cross_entropy(
    logits, classes, losses, tokens, width, stride,
    GRADIENT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """One pass over [T, width] logits gives the losses. A second leaves their gradient in place.

    A class of -1 is ignored. One beyond the width gives NaN.
    """
    i = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    wanted = tl.load(classes + i, i < tokens, -1)
    rows, scored = logits + i * stride, wanted >= 0
    chosen = tl.load(rows + wanted, scored & (wanted < width), 0.0).to(tl.float32)
    top, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, width, BN):
        j = start + tl.arange(0, BN)[None, :]
        x = tl.load(rows[:, None] + j, scored[:, None] & (j < width), 0.0).to(tl.float32)
        x = tl.where(j < width, x, float("-inf"))
        higher = tl.maximum(top, tl.max(x, 1))
        top, total = higher, total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)
    log_sum = top + tl.log(total)
    loss = tl.where(wanted < width, log_sum - chosen, float("nan"))
    tl.store(losses + i, tl.where(scored, loss, 0.0), i < tokens)
    if GRADIENT:
        tl.debug_barrier()  # every thread has read `chosen`, which another is about to overwrite
        for start in range(0, width, BN):
            j = start + tl.arange(0, BN)[None, :]
            inside = (i < tokens)[:, None] & (j < width)
            x = tl.load(rows[:, None] + j, inside & scored[:, None], 0.0).to(tl.float32)
            slope = tl.exp(x - log_sum[:, None]) - tl.where(j == wanted[:, None], 1.0, 0.0)
            tl.store(rows[:, None] + j, tl.where(scored[:, None], slope, 0.0), inside)

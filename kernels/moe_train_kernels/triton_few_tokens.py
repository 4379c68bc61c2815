"""The Triton kernels of the ops for a few tokens. S = T * K slots; tensors are contiguous.

Each casts or decodes its matrix, and adds its adapter and bias, by itself. `L` is a `Layout`, and
`F` the `TileFormat` of a quantised matrix, or None. No kernel waits for the host or is tuned.
"""

import triton
import triton.language as tl

from moe_train_kernels.triton_activations import gate_curve, up_curve
from moe_train_kernels.triton_formats import right_tile
from moe_train_kernels.triton_kernels import locate


@triton.jit
def _affine(
    rows, filled, expert, first, matrix, a, b, bias, scale, L: tl.constexpr, F: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """BN of an expert's outputs from the `first` on, for inputs whose starts `rows` points at."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    RANK: tl.constexpr = L.padded_rank
    j, r = first + tl.arange(0, BN), tl.arange(0, RANK)
    inside = j < L.outputs
    total = tl.zeros((rows.shape[0], BN), tl.float32)
    thin = tl.zeros((rows.shape[0], RANK), tl.float32)
    if F is None:  # in 64 bits, for a large vocabulary's sake
        matrix += expert * L.outputs * L.inputs + first.to(tl.int64) * L.output_step
    else:
        matrix += expert * F.size
    for start in range(0, L.inputs, BK):
        k = start + tl.arange(0, BK)
        exists = k < L.inputs
        x = tl.load(rows[:, None] + k[None, :], filled[:, None] & exists[None, :], 0.0)
        if F is None:
            at = tl.arange(0, BN)[None, :] * L.output_step + k[:, None] * L.input_step
            w = tl.load(matrix + at, exists[:, None] & inside[None, :], 0.0).to(DTYPE)
        else:
            w = right_tile(matrix, start, first, F, BK, BN, DTYPE)
        total = tl.dot(x, w, total, input_precision=PRECISION)
        if L.rank > 0:
            factor = a + expert * L.rank * L.inputs + (r[None, :] * L.inputs + k[:, None])
            tile = tl.load(factor, exists[:, None] & (r < L.rank)[None, :], 0.0).to(DTYPE)
            thin = tl.dot(x, tile, thin, input_precision=PRECISION)
    if L.rank > 0:
        factor = b + expert * L.outputs * L.rank + (j[None, :] * L.rank + r[:, None])
        tile = tl.load(factor, (r < L.rank)[:, None] & inside[None, :], 0.0).to(DTYPE)
        total += scale * tl.dot(thin.to(DTYPE), tile, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + expert * L.outputs + j, inside, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["tokens"])
def dense_of_few(
    inputs, outputs, tokens, matrix, a, b, bias, scale, L: tl.constexpr, F: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """At most BM tokens times BN outputs."""
    i, first = tl.arange(0, BM), tl.program_id(0) * BN
    rows, filled = inputs + i * L.inputs, i < tokens
    total = _affine(rows, filled, 0, first, matrix, a, b, bias, scale, L, F, BN, BK, PRECISION)
    j = first + tl.arange(0, BN)[None, :]
    tl.store(outputs + i[:, None] * L.outputs + j, total, filled[:, None] & (j < L.outputs))


@triton.jit(do_not_specialize=["slots"])
def sort_few(indices, order, positions, bounds, slots, experts, BLOCK_S: tl.constexpr):
    """Each program places one expert's slots, as `slots.py` would. The last has the empty ones."""
    expert, slot = tl.program_id(0), tl.arange(0, BLOCK_S)
    chosen = tl.load(indices + slot, slot < slots, experts)
    chosen = tl.where((chosen < 0) | (chosen > experts), experts, chosen)
    start = tl.sum((chosen < expert).to(tl.int32), 0)
    is_own = (chosen == expert) & (slot < slots)
    position = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
    tl.store(bounds + expert, start)
    tl.store(order + position, slot, is_own)
    tl.store(positions + slot, position, is_own)


@triton.jit
def gate_up_of_few(
    hidden, order, bounds, activation, experts, top_k, matrix, a, b, bias, scale,
    L: tl.constexpr, F: tl.constexpr, V: tl.constexpr, BLOCK_E: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The activation [S, n] of the sorted slots."""
    INNER: tl.constexpr = L.outputs // 2 if V.gated else L.outputs
    SPAN: tl.constexpr = 2 if V.interleaved else 1
    expert, slots, filled, tile = locate(bounds, experts, INNER, BLOCK_E, BM, BN)
    if expert < experts:
        rows = hidden + tl.load(order + slots, filled, 0) // top_k * L.inputs
        first = tile * BN
        gate = _affine(
            rows, filled, expert, first * SPAN, matrix, a, b, bias, scale,
            L, F, BN * SPAN, BK, PRECISION,
        )  # fmt: skip
        if V.interleaved:
            gate, up = tl.split(tl.reshape(gate, (BM, BN, 2)))
        elif V.gated:
            up = _affine(
                rows, filled, expert, INNER + first, matrix, a, b, bias, scale,
                L, F, BN, BK, PRECISION,
            )  # fmt: skip
        value, _ = gate_curve(gate, V)
        if V.gated:
            value *= up_curve(up, V)[0]
        j = first + tl.arange(0, BN)[None, :]
        tl.store(activation + slots[:, None] * INNER + j, value, filled[:, None] & (j < INNER))


@triton.jit
def down_of_few(
    activation, weights, order, bounds, outputs, experts, matrix, a, b, bias, scale,
    L: tl.constexpr, F: tl.constexpr, BLOCK_E: tl.constexpr,
    PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The outputs [S, d] of the sorted slots, each times its routing weight."""
    expert, slots, filled, tile = locate(bounds, experts, L.outputs, BLOCK_E, BM, BN)
    if expert < experts:
        rows, first = activation + slots * L.inputs, tile * BN
        total = _affine(
            rows, filled, expert, first, matrix, a, b, bias, scale, L, F, BN, BK, PRECISION
        )
        weight = tl.load(weights + tl.load(order + slots, filled, 0), filled, 0.0).to(tl.float32)
        j = first + tl.arange(0, BN)[None, :]
        written = filled[:, None] & (j < L.outputs)
        tl.store(outputs + slots[:, None] * L.outputs + j, total * weight[:, None], written)

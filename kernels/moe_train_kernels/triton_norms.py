"""The Triton kernels of RMS norm and rotary positions, on contiguous rows of WIDTH.

A row is held as two halves, since a rotation mixes them. `weight` is None for a rotation alone,
and `cos` and `sin` are None for a norm alone. They have `positions` rows, each for `heads` rows.
"""

import triton
import triton.language as tl


@triton.jit
def _load_halves(matrix, rows, is_row, WIDTH: tl.constexpr, BN: tl.constexpr):
    HALF: tl.constexpr = (WIDTH + 1) // 2
    j = tl.arange(0, BN)[None, :]
    at = matrix + rows * WIDTH + j
    first = tl.load(at, is_row & (j < HALF), 0.0)
    second = tl.load(at + HALF, is_row & (j < WIDTH - HALF), 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _store_halves(matrix, rows, is_row, first, second, WIDTH: tl.constexpr, BN: tl.constexpr):
    HALF: tl.constexpr = (WIDTH + 1) // 2
    j = tl.arange(0, BN)[None, :]
    at = matrix + rows * WIDTH + j
    tl.store(at, first, is_row & (j < HALF))
    tl.store(at + HALF, second, is_row & (j < WIDTH - HALF))


@triton.jit
def _angles(cos, sin, rows, is_row, WIDTH: tl.constexpr, BN: tl.constexpr):
    """Their two halves are equal, so only the first is read."""
    j = tl.arange(0, BN)[None, :]
    at, inside = rows * WIDTH + j, is_row & (j < WIDTH // 2)
    cosines, sines = tl.load(cos + at, inside, 0.0), tl.load(sin + at, inside, 0.0)
    return cosines.to(tl.float32), sines.to(tl.float32)


@triton.jit
def _row_mean(first, second, WIDTH: tl.constexpr):
    return tl.sum(first + second, 1)[:, None] * (1 / WIDTH)


@triton.jit(do_not_specialize=["count", "heads", "positions"])
def norm_forward(
    inputs, weight, cos, sin, outputs, count, heads, positions, epsilon,
    WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    is_row = rows < count
    x1, x2 = _load_halves(inputs, rows, is_row, WIDTH, BN)
    if weight is not None:
        w1, w2 = _load_halves(weight, 0, True, WIDTH, BN)
        scale = tl.rsqrt(_row_mean(x1 * x1, x2 * x2, WIDTH) + epsilon)
        x1, x2 = x1 * scale * w1, x2 * scale * w2
    if cos is not None:
        c, s = _angles(cos, sin, rows // heads % positions, is_row, WIDTH, BN)
        x1, x2 = x1 * c - x2 * s, x2 * c + x1 * s
    _store_halves(outputs, rows, is_row, x1, x2, WIDTH, BN)


@triton.jit(do_not_specialize=["count", "heads", "positions"])
def norm_backward(
    inputs, weight, cos, sin, grad, grad_inputs, weight_sums, count, heads, positions, epsilon,
    WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Programs take tiles in turn. Each leaves its part of the weight's gradient in a row."""
    program = tl.program_id(0).to(tl.int64)
    sum1, sum2 = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for start in range(program * BM, count, tl.num_programs(0) * BM):
        rows = start + tl.arange(0, BM).to(tl.int64)[:, None]
        is_row = rows < count
        g1, g2 = _load_halves(grad, rows, is_row, WIDTH, BN)
        if cos is not None:
            c, s = _angles(cos, sin, rows // heads % positions, is_row, WIDTH, BN)
            g1, g2 = g1 * c + g2 * s, g2 * c - g1 * s
        if weight is not None:
            x1, x2 = _load_halves(inputs, rows, is_row, WIDTH, BN)
            w1, w2 = _load_halves(weight, 0, True, WIDTH, BN)
            scale = tl.rsqrt(_row_mean(x1 * x1, x2 * x2, WIDTH) + epsilon)
            x1, x2 = tl.where(is_row, x1 * scale, 0.0), tl.where(is_row, x2 * scale, 0.0)
            sum1, sum2 = sum1 + g1 * x1, sum2 + g2 * x2
            g1, g2 = g1 * w1, g2 * w2
            along = _row_mean(g1 * x1, g2 * x2, WIDTH)
            g1, g2 = scale * (g1 - x1 * along), scale * (g2 - x2 * along)
        _store_halves(grad_inputs, rows, is_row, g1, g2, WIDTH, BN)
    if weight_sums is not None:
        first, second = tl.sum(sum1, 0)[None, :], tl.sum(sum2, 0)[None, :]
        _store_halves(weight_sums, program, True, first, second, WIDTH, BN)

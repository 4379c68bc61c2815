"""A variant's elementwise step in Triton. Each part returns its value and its derivative.

`V` is a `Variant`, and a constant, so a kernel is compiled with only the steps that it needs.
"""

import triton
import triton.language as tl


@triton.jit
def _soft_cap(x, CAP: tl.constexpr):
    """Near 0 by tanh's series, since the difference of exponentials loses digits there."""
    y = x * (1 / CAP)
    square = y * y
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    bent = tl.where(square < 0.09, y * series, 2 * tl.sigmoid(2 * y) - 1)
    return CAP * bent, 1 - bent * bent


@triton.jit
def _activation(x, V: tl.constexpr):
    if V.activation == "silu":
        opened = tl.sigmoid(V.alpha * x)
        if V.gate_cap > 0:
            factor, slope = _soft_cap(x, V.gate_cap)
            value = factor * opened
            slope = slope * opened + V.alpha * value * (1 - opened)
        else:
            value = x * opened
            slope = opened + V.alpha * value * (1 - opened)
    elif V.activation == "gelu":
        opened = 0.5 + 0.5 * tl.erf(x * 0.707106781)
        value, slope = x * opened, opened + x * 0.398942280 * tl.exp(-0.5 * x * x)
    elif V.activation == "gelu_tanh":
        opened = tl.sigmoid(x * (1.595769122 + 0.071354816 * x * x))
        value = x * opened
        slope = opened + value * (1 - opened) * (1.595769122 + 0.214064449 * x * x)
    elif V.activation == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    else:
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def gate_curve(x, V: tl.constexpr):
    if V.limit == 0:
        value, slope = _activation(x, V)
    elif V.clamps_after:
        value, slope = _activation(x, V)
        above = value > V.limit
        value, slope = tl.where(above, V.limit, value), tl.where(above, 0.0, slope)
    else:
        value, slope = _activation(tl.where(x > V.limit, V.limit, x), V)
        slope = tl.where(x > V.limit, 0.0, slope)
    return value, slope


@triton.jit
def up_curve(x, V: tl.constexpr):
    value, slope = x, 1.0
    if V.limit > 0:
        value = tl.where(x > V.limit, V.limit, tl.where(x < -V.limit, -V.limit, x))
    if V.up_cap > 0:
        value, slope = _soft_cap(value, V.up_cap)
    if V.limit > 0:
        slope = tl.where(tl.abs(x) > V.limit, 0.0, slope)
    if V.up_offset != 0:
        value += V.up_offset
    return value, slope

"""A variant's elementwise step in PyTorch. Autograd does not run inside an op, so each part
returns its result and a function from that result's gradient to its input's.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moe_train_kernels.variants import Variant

Step = tuple[Tensor, Callable[[Tensor], Tensor]]
_aten = torch.ops.aten


def activate(variant: Variant, projected: Tensor) -> Step:
    """H [S, 2n], or [S, n] without a gate -> [S, n]. The way back may overwrite its argument."""
    if not variant.gated:
        return _gate(variant, projected)
    alternate = variant.interleaved
    first, second = (projected[:, ::2], projected[:, 1::2]) if alternate else projected.chunk(2, 1)
    (gate, gate_back), (up, up_back) = _gate(variant, first), _up(variant, second)

    def back(grad: Tensor) -> Tensor:
        halves = gate_back(grad * up), up_back(grad.mul_(gate))
        return torch.stack(halves, 2).flatten(1) if alternate else torch.cat(halves, 1)

    return gate * up, back


def _gate(variant: Variant, x: Tensor) -> Step:
    steps = [partial(_activation, variant)]
    if variant.limit:
        steps.insert(variant.clamps_after, partial(_clamp, None, variant.limit))
    return _chain(x, steps)


def _up(variant: Variant, x: Tensor) -> Step:
    steps = [partial(_clamp, -variant.limit, variant.limit)] if variant.limit else []
    steps += [partial(_soft_cap, variant.up_cap)] if variant.up_cap else []
    up, back = _chain(x, steps)
    return up + variant.up_offset if variant.up_offset else up, back


def _chain(x: Tensor, steps: list[partial[Step]]) -> Step:
    if not steps:
        return x, lambda grad: grad
    middle, first_back = steps[0](x)
    result, rest_back = _chain(middle, steps[1:])
    return result, lambda grad: first_back(rest_back(grad))


def _activation(variant: Variant, x: Tensor) -> Step:
    name, alpha = variant.activation, variant.alpha
    if name in ("gelu", "gelu_tanh"):
        form = "none" if name == "gelu" else "tanh"
        return gelu(x, approximate=form), lambda g: _aten.gelu_backward(g, x, approximate=form)
    if name == "relu":
        return x.relu(), lambda g: g.where(x > 0, 0)
    if name == "relu2":
        positive = x.relu()
        return positive.square(), lambda g: 2 * positive * g
    if alpha == 1 and not variant.gate_cap:
        return silu(x), lambda g: _aten.silu_backward(g, x)
    factor, back = _soft_cap(variant.gate_cap, x) if variant.gate_cap else _chain(x, [])
    opened = torch.sigmoid(alpha * x)
    return (
        factor * opened,
        lambda g: back(g * opened) + alpha * _aten.sigmoid_backward(g * factor, opened),
    )


def _clamp(low: float | None, high: float, x: Tensor) -> Step:
    clamped = x.clamp(low, high)
    return clamped, lambda g: g.where(clamped == x, 0)


def _soft_cap(cap: float, x: Tensor) -> Step:
    bent = torch.tanh(x / cap)
    return cap * bent, lambda g: _aten.tanh_backward(g, bent)

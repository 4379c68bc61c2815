"""Noise as a pure function of integers, so that no layout or recomputation changes it."""

import torch
from torch import Tensor

_LOW_BITS = 2**32 - 1


def keyed_uniform(width: int, *keys: Tensor | int) -> Tensor:
    """[T, width] in (0, 1). The first key is a tensor, and together they broadcast to [T]."""
    state = torch.zeros_like(torch.as_tensor(keys[0]))
    for key in keys:
        state = _mix(state ^ (key & _LOW_BITS))
    columns = _mix(torch.arange(1, width + 1, device=state.device))
    return ((_mix(state[:, None] ^ columns) >> 9) + 0.5).float() / 2**23


def _mix(bits: Tensor) -> Tensor:
    """Scrambles 32 bits. The factors are below 2**31, so that no product overflows."""
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _LOW_BITS
    bits = (bits ^ bits >> 15) * 0x735A2D97 & _LOW_BITS
    return bits ^ bits >> 15

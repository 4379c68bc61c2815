"""Brings matrices' singular values near 1, for Muon. Stacks are [N, rows, columns]."""

import functools
import math

import torch
from torch import Tensor

from moe_train_kernels import native

_QUINTIC, _QUINTIC_ROUNDS = (3.4445, -4.7750, 2.0315), 5
_GAIN, _REACH = 2.55, 0.8  # a cubic round's factor on small values, and where they would end
_MARGIN = 1.01  # for rounding: a value above 1 could change its sign
_LARGEST_NATIVE = 2**18  # elements. Beyond that, a matrix leaves a core's cache


def orthogonalize(
    matrices: Tensor, dtype: torch.dtype | None = None, cubic_rounds: int | None = None
) -> Tensor:
    """By Muon's usual 15 matmuls in `dtype`, or by two for each of `cubic_rounds`."""
    dtype, is_small = dtype or matrices.dtype, matrices.shape[1:].numel() <= _LARGEST_NATIVE
    if cubic_rounds and is_small and dtype == torch.float32 and native.serves(matrices):
        results = matrices.new_empty(matrices.shape)
        cubics = torch.tensor(_cubics(cubic_rounds), dtype=dtype, device="cpu")
        given = matrices.contiguous()
        native.call("newton_schulz", *given.shape, given, cubic_rounds, cubics, results)
        return results
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype, cubic_rounds).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    return (_cubic(x, cubic_rounds) if cubic_rounds else _quintic(x)).to(matrices.dtype)


def _quintic(x: Tensor) -> Tensor:
    a, b, c = _QUINTIC
    for _ in range(_QUINTIC_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _cubic(x: Tensor, rounds: int) -> Tensor:
    for number, (a, b) in enumerate(_cubics(rounds)):
        gram = x @ x.mT
        if number == 0:  # its norm bounds the largest value far more tightly than x's own does
            bound = gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-4)
            x, gram = x * bound.rsqrt(), gram / bound
        x = torch.baddbmm(x, gram, x, beta=a, alpha=b)
    return x


@functools.cache
def _cubics(rounds: int) -> list[tuple[float, float]]:
    """Each round takes a value x to a x + b x^3, which is best for those in [low, 1].

    The scaling is Chen and Chow's (2014): both ends of that range map to the next round's `low`.
    """
    low, pairs = _REACH / _GAIN**rounds, []
    for left in reversed(range(rounds)):
        stretch = math.sqrt(3 / (1 + low + low**2)) / _MARGIN
        a, b = 1.5 * stretch, -0.5 * stretch**3
        low = a * low + b * low**3
        size = 1 if left else 2 / (1 + low)  # the last centres the values on 1
        pairs.append((a * size, b * size))
    return pairs

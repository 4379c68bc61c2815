"""Finds the variant that one of transformers' experts modules computes.

Its declarations give the storage and the candidates. Its own code, run on a grid, picks among them.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from moe_train_kernels.activations import activate
from moe_train_kernels.variants import ACTIVATIONS, Variant

_TOLERANCE = 1e-6  # some modules compute in fp32 whatever they are given


@torch.no_grad()
def recognise(experts: Any) -> Variant | str:
    """Or, if the op cannot compute them, what they have that it lacks. No weight is read."""
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm"
    for name, _ in experts.named_parameters():
        if "up_proj" not in name and "down_proj" not in name:
            return f"the parameter {name}"
    declared = Variant(
        gated=experts.has_gate,
        interleaved=experts.has_gate and not experts.is_concatenated,
        transposed=experts.is_transposed,
        biased=experts.has_bias,
    )
    projected, size = _grid(declared)
    try:
        own = (experts._apply_gate if declared.gated else experts.act_fn)(projected.clone())
        size = size + own.abs()
        errors = {
            variant: float(((activate(variant, projected)[0] - own) / size).abs().max())
            for variant in _candidates(experts, declared)
        }
    except RuntimeError as error:  # as from a buffer with a number for each channel
        return f"an activation that cannot be probed: {error}"
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _TOLERANCE else "another activation"


def _grid(declared: Variant) -> tuple[Tensor, Tensor]:
    """An H with every pair of gate and up values, and the size against which errors count."""
    sizes = torch.logspace(-2, 5, 36, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="xy")
    if not declared.gated:
        return gate, gate.abs()
    return torch.stack([gate, up], 2 if declared.interleaved else 1).flatten(1), (gate * up).abs()


def _candidates(experts: nn.Module, declared: Variant) -> Iterator[Variant]:
    """The simplest first, so that it wins a tie."""
    limits, caps = ([0.0, *_numbers(experts, word)] for word in ("limit", "cap"))
    curves = [("silu", *pair) for pair in product([1.0, *_numbers(experts, "alpha")], caps)]
    curves += [(name, 1.0, 0.0) for name in ACTIVATIONS[1:]]
    clamps = [(0.0, False), *product(limits[1:], (False, True))]
    ups = list(product(caps, (0.0, 1.0))) if declared.gated else [(0.0, 0.0)]
    for (name, alpha, cap), (limit, after), (up_cap, offset) in product(curves, clamps, ups):
        gate = replace(declared, activation=name, alpha=alpha, gate_cap=cap)
        yield replace(gate, limit=limit, clamps_after=after, up_cap=up_cap, up_offset=offset)


def _numbers(experts: nn.Module, word: str) -> list[float]:
    """The positive ones that it or its children hold, under a name with that word in it."""
    named = (x for module in experts.modules() for name, x in vars(module).items() if word in name)
    return sorted({float(x) for x in named if type(x) in (int, float) and 0 < x < inf})

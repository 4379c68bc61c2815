"""The expert op in plain PyTorch, one expert at a time. Shapes are those of `experts.py`."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu

from moe_train_kernels.destinations import SKIP, WRITE, Destination
from moe_train_kernels.precision import add_product, sum_dtype
from moe_train_kernels.slots import sorted_slots


def check(device: torch.device, dtype: torch.dtype) -> None:
    """It runs everywhere."""


def forward(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, order: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, scales = sorted_slots(weights, order, hidden.dtype)
    output = hidden.new_zeros(hidden.shape, dtype=sum_dtype(hidden))
    projected = hidden.new_empty(len(order), gate_up.shape[1])
    projected[int(bounds[-1]) :] = 0  # the empty slots
    for expert, slots in _busy_experts(bounds):
        inputs = hidden.index_select(0, tokens[slots])
        gate, up = torch.mm(inputs, gate_up[expert].T, out=projected[slots]).chunk(2, dim=1)
        activation = silu(gate).mul_(up).mul_(scales[slots])
        output.index_add_(0, tokens[slots], (activation @ down[expert].T).to(output.dtype))
    return output.to(hidden.dtype), projected


def backward(
    grad: Tensor,
    hidden: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    order: Tensor,
    bounds: Tensor,
    projected: Tensor,
    into: Destination | None,
) -> tuple[Tensor, Tensor]:
    tokens, scales = sorted_slots(weights, order, hidden.dtype)
    grad_hidden = hidden.new_zeros(hidden.shape, dtype=sum_dtype(hidden))
    grad_scales = grad_hidden.new_zeros(len(order))
    modes = into.modes.tolist() if into else []
    for total in into[:2] if into else ():
        total[[expert for expert, mode in enumerate(modes) if mode == WRITE]] = 0
    for expert, slots in _busy_experts(bounds):
        rows, scale = tokens[slots], scales[slots]
        gate, up = projected[slots].chunk(2, dim=1)
        gated = silu(gate)
        activation = gated * up
        grad_output = grad.index_select(0, rows)
        grad_activation = grad_output @ down[expert]
        grad_scales[slots] = (grad_activation * activation).sum(1, dtype=grad_scales.dtype)

        grad_activation.mul_(scale)
        grad_gate = torch.ops.aten.silu_backward(grad_activation * up, gate)
        grad_projected = torch.cat([grad_gate, grad_activation.mul_(gated)], dim=1)
        if into and modes[expert] != SKIP:
            add_product(into.down[expert], grad_output.T, activation.mul_(scale))
            add_product(into.gate_up[expert], grad_projected.T, hidden.index_select(0, rows))
        grad_hidden.index_add_(0, rows, (grad_projected @ gate_up[expert]).to(grad_hidden))
    grad_weights = torch.empty_like(grad_scales).index_copy_(0, order, grad_scales)
    grad_weights = grad_weights.view(weights.shape).to(weights.dtype)
    return grad_hidden.to(hidden.dtype), grad_weights


def _busy_experts(bounds: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if stop > start:
            yield expert, slice(start, stop)

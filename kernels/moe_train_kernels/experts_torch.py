"""The expert op in plain PyTorch, one expert at a time. Shapes are those of `experts.py`."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from moe_train_kernels.activations import activate
from moe_train_kernels.destinations import SKIP, WRITE, Destination
from moe_train_kernels.precision import add_product, sum_dtype
from moe_train_kernels.slots import sorted_slots
from moe_train_kernels.stacks import Problem, Stack


def check(device: torch.device, dtype: torch.dtype) -> None:
    """It runs everywhere."""


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    hidden = p.hidden
    tokens, scales = sorted_slots(p.weights, p.order, hidden.dtype)
    output = hidden.new_zeros(hidden.shape, dtype=sum_dtype(hidden))
    projected = hidden.new_zeros(len(p.order), p.gate_up.shape[1])
    for expert, slots in _busy_experts(p.bounds):
        projected[slots] = _project(hidden.index_select(0, tokens[slots]), p.gate_up, expert)
        if p.variant.biased:
            projected[slots] += p.bias[expert]
        activation = activate(p.variant, projected[slots])[0].mul_(scales[slots])
        output.index_add_(0, tokens[slots], _project(activation, p.down, expert).to(output.dtype))
    return output.to(hidden.dtype), projected


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    hidden = p.hidden
    tokens, scales = sorted_slots(p.weights, p.order, hidden.dtype)
    grad_hidden = hidden.new_zeros(hidden.shape, dtype=sum_dtype(hidden))
    grad_scales = grad_hidden.new_zeros(len(p.order))
    factors = [grad_hidden.new_zeros(x.shape) for x in (*p.gate_up.factors, *p.down.factors)]
    grad_bias = grad_hidden.new_zeros(p.bias.shape)
    modes = into.modes.tolist() if into else []
    for total in into[:2] if into else ():
        total[[expert for expert, mode in enumerate(modes) if mode == WRITE]] = 0
    for expert, slots in _busy_experts(p.bounds):
        rows, scale = tokens[slots], scales[slots]
        activation, activate_back = activate(p.variant, projected[slots])
        inputs, grad_output = hidden.index_select(0, rows), grad.index_select(0, rows)
        grad_activation = _project_back(
            grad_output, activation * scale, p.down, expert, factors[2:]
        )
        grad_scales[slots] = (grad_activation * activation).sum(1, dtype=grad_scales.dtype)

        grad_projected = activate_back(grad_activation.mul_(scale))
        if p.variant.biased:
            grad_bias[expert] = grad_projected.sum(0, dtype=grad_bias.dtype)
        if into and modes[expert] != SKIP:
            add_product(p.down.upright(into.down[expert]), grad_output.T, activation.mul_(scale))
            add_product(p.gate_up.upright(into.gate_up[expert]), grad_projected.T, inputs)
        grad_inputs = _project_back(grad_projected, inputs, p.gate_up, expert, factors[:2])
        grad_hidden.index_add_(0, rows, grad_inputs.to(grad_hidden))
    grad_weights = torch.empty_like(grad_scales).index_copy_(0, p.order, grad_scales)
    return [grad_hidden, grad_weights.view(p.weights.shape), *factors, grad_bias]


def _project(rows: Tensor, stack: Stack, expert: int) -> Tensor:
    a, b = stack.a[expert], stack.b[expert]
    product = rows @ stack.expanded(rows.dtype, expert).T
    return product.addmm_(rows @ a.T, b.T) if stack.rank else product


def _project_back(
    grad: Tensor, inputs: Tensor, stack: Stack, expert: int, factors: list[Tensor]
) -> Tensor:
    """The gradient of `_project`'s rows. Those of the adapter go into `factors`."""
    a, b = stack.a[expert], stack.b[expert]
    product = grad @ stack.expanded(grad.dtype, expert)
    if stack.rank:
        thin = grad @ b
        factors[0][expert], factors[1][expert] = thin.T @ inputs, grad.T @ (inputs @ a.T)
        product.addmm_(thin, a)
    return product


def _busy_experts(bounds: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if stop > start:
            yield expert, slice(start, stop)

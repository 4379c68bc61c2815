"""The expert op in C++, for fp32 on a CPU. Shapes are those of `experts.py`."""

import torch
from torch import Tensor

from moe_train_kernels import native
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import Destination


def check(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu" or dtype != torch.float32:
        raise Unavailable("it is for fp32 on a CPU")
    native.library()


def forward(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, order: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    output = hidden.new_empty(hidden.shape)
    projected = hidden.new_empty(len(order), gate_up.shape[1])
    projected[int(bounds[-1]) :] = 0  # the empty slots
    problem = _problem(hidden, weights, gate_up, down, order, bounds)
    native.call("experts_forward", *problem, output, projected)
    return output, projected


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
    grad_hidden, grad_weights = hidden.new_empty(hidden.shape), hidden.new_zeros(weights.shape)
    problem = _problem(hidden, weights, gate_up, down, order, bounds)
    outputs = grad_hidden, grad_weights, *(into or (None, None, None))
    native.call("experts_backward", *problem, projected, grad, *outputs)
    return grad_hidden, grad_weights.to(weights.dtype)


def _problem(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, order: Tensor, bounds: Tensor
) -> tuple[int | Tensor, ...]:
    experts, width, inner = down.shape
    tensors = hidden, weights.float(), gate_up, down, order, bounds
    return *weights.shape, width, inner, experts, *tensors

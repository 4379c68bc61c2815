"""The expert op on Liger's kernels, as of liger-kernel 0.8. Shapes are those of `experts.py`.

Liger has them only inside one autograd function, whose two halves run here on a context of ours.
Each half waits once for the GPU.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction, compute_routing_metadata
from torch import Tensor

from moe_train_kernels import other_kernels
from moe_train_kernels.destinations import Destination
from moe_train_kernels.other_kernels import Filled
from moe_train_kernels.stacks import Problem

_PLACE_OF_H = 3  # among the tensors that it saves

check = partial(other_kernels.check, "liger")


class _Context(SimpleNamespace):
    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *_: Tensor) -> None:
        """Autograd never sees the results."""

    def set_materialize_grads(self, _: bool) -> None:
        """Backward always gets a gradient."""


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    f = Filled.of(p)
    context = _Context()
    inputs = f.hidden, f.gate_up, f.down, _indices(f), f.weights
    output = LigerFusedMoEFunction.forward(context, *inputs)
    return output, context.saved_tensors[_PLACE_OF_H]


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    f = Filled.of(p)
    experts, width, inner = p.down.shape
    tokens, top_k = f.weights.shape
    _, *routes = compute_routing_metadata(_indices(f), experts)
    sizes = {"T": tokens, "K": top_k, "TK": tokens * top_k, "E": experts, "H": width}
    context = _Context(**sizes, intermediate_dim=inner, num_m_tiles=len(routes[-1]))
    context.save_for_backward(f.hidden, f.gate_up, f.down, projected, f.weights.flatten(), *routes)
    grad_hidden, first, second, _, grad_weights = LigerFusedMoEFunction.backward(context, grad)
    if into:
        into.deliver(first, into.gate_up)
        into.deliver(second, into.down)
    return f.gradients(p, grad_hidden, grad_weights)


def _indices(f: Filled) -> Tensor:
    return torch.searchsorted(f.bounds, f.positions, right=True, out_int32=True) - 1


def own_op(hidden: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Any:
    """Call the kernels as Liger's users do, to compare with."""
    return LigerFusedMoEFunction.apply(hidden, gate_up, down, indices.int(), weights)

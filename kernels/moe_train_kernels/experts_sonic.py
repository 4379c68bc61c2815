"""The expert op on SonicMoE's kernels, as of sonic-moe 0.1.2. Shapes are those of `experts.py`.

It calls the ops under SonicMoE's autograd functions, on our sort order. In their H, the gate and up
columns alternate.
"""

from functools import partial
from typing import Any

import torch
from sonicmoe.enums import ActivationType
from sonicmoe.functional import backward as backward_ops
from sonicmoe.functional import forward as forward_ops
from sonicmoe.functional import moe_general_routing_inputs
from torch import Tensor

from moe_train_kernels import other_kernels
from moe_train_kernels.destinations import Destination
from moe_train_kernels.experts_grouped import at_aligned_address
from moe_train_kernels.other_kernels import Filled
from moe_train_kernels.stacks import Problem

check = partial(other_kernels.check, "sonic")


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    f = Filled.of(p)
    _, width, inner = p.down.shape
    projected, activation, outputs = (
        f.hidden.new_empty(len(p.order), size) for size in (2 * inner, inner, width)
    )
    forward_ops._up_projection_forward(
        x=f.hidden,
        w1=_experts_last(f.gate_up),
        h=projected,
        a=activation,
        b1=None,
        activation_type="swiglu",
        concat_layout=True,
        **_groups(p, f),
    )
    forward_ops._down_projection_forward(
        w2=_experts_last(f.down), a=activation, y=outputs, b2=None, expert_frequency_offset=f.bounds
    )
    output = torch.empty_like(f.hidden)
    forward_ops._router_forward(y=outputs, o=output, topk_scores=f.weights.flatten(), **_slots(f))
    return output, projected


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    f = Filled.of(p)
    _, width, inner = p.down.shape
    groups = _groups(p, f)
    layout = {"is_glu_activation": True, "concat_layout": True}
    grad_projected, scaled, grad_inputs = (
        f.hidden.new_empty(len(p.order), size) for size in (2 * inner, inner, width)
    )
    grad_weights = f.weights.new_empty(len(p.order))
    backward_ops._down_projection_backward_act(
        dout=grad,
        h=projected,
        w2=_experts_last(f.down),
        dh=grad_projected,
        ds=grad_weights,
        b2=None,
        db2=None,
        a_prime=scaled,
        topk_scores=f.weights.flatten(),
        s_scatter_idx=p.order.int(),
        activation_type="swiglu",
        **groups,
    )
    backward_ops._up_projection_backward_act(
        w1=_experts_last(f.gate_up),
        dx_expanded=grad_inputs,
        dh=grad_projected,
        db1=None,
        expert_frequency_offset=f.bounds,
        **layout,
    )
    grad_hidden = torch.empty_like(f.hidden)
    backward_ops._token_broadcast_backward(
        dx_reduced=grad_hidden, dx_expanded=grad_inputs, **_slots(f)
    )
    if into:
        first, second = torch.zeros_like(f.gate_up), torch.zeros_like(f.down)
        backward_ops._up_projection_backward_weight(
            x=f.hidden, dw1=_experts_last(first), dh=grad_projected, **groups, **layout
        )
        backward_ops._down_projection_backward_weight(
            dout=grad, a_prime=scaled, dw2=_experts_last(second), **groups
        )
        into.deliver(first, into.gate_up)
        into.deliver(second, into.down)
    return f.gradients(p, grad_hidden, grad_weights)


def _experts_last(stack: Tensor) -> Tensor:
    """Return a view [out, in, E]."""
    return at_aligned_address(stack).permute(1, 2, 0)


def _groups(p: Problem, f: Filled) -> dict[str, Tensor]:
    """Return the arguments that give each expert its tokens."""
    tokens = p.order // f.weights.shape[1]
    return {"expert_frequency_offset": f.bounds, "x_gather_idx": tokens.int()}


def _slots(f: Filled) -> dict[str, Any]:
    """Return the arguments of a sum over each token's slots."""
    return {
        "s_reverse_scatter_idx": f.positions.flatten(),
        "num_activated_expert_per_token_offset": None,
        "varlen_K_max": f.weights.shape[1],
        "H": f.hidden.shape[1],
        "is_varlen_K": False,
    }


def own_op(hidden: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Any:
    """Call the kernels as SonicMoE's users do, to compare with."""
    slots = torch.arange(indices.numel(), dtype=torch.int32, device=indices.device)
    routes = weights.flatten(), slots // indices.shape[1], indices.flatten().int()
    matrices = _experts_last(gate_up), None, _experts_last(down), None
    output, _ = moe_general_routing_inputs(
        hidden,
        *routes,
        *matrices,
        E=len(down),
        stream_id=None,
        activation_type=ActivationType.SWIGLU,
        concat_layout=True,
    )
    return output

"""The expert op: gather, SwiGLU, weighting and scatter as one differentiable operator.

T tokens of width d, E experts of width n, K slots per token. Backward needs only the inputs, the
sort order and H, the first product. The gathered inputs and the experts' outputs are never kept.
"""

from typing import Any

import torch
from torch import Tensor

from moe_train_kernels import experts_torch
from moe_train_kernels.precision import product_dtype


def swiglu_experts(
    hidden: Tensor, indices: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor
) -> Tensor:
    """Each token's weighted sum of its experts' SwiGLU outputs, [T, d].

    Args:
        hidden: [T, d].
        indices: [T, K] expert numbers. A number >= E is an empty slot.
        weights: [T, K] routing weights.
        gate_up_proj: [E, 2n, d], the gate half first.
        down_proj: [E, d, n].
    """
    _check_shapes(hidden, indices, weights, gate_up_proj, down_proj)
    dtype = product_dtype(hidden)
    experts, order = indices.flatten().sort(stable=True)
    numbers = torch.arange(len(down_proj) + 1, device=indices.device, dtype=indices.dtype)
    bounds = torch.searchsorted(experts, numbers)  # expert e owns order[bounds[e]:bounds[e + 1]]
    output: Tensor
    output, _ = _forward(
        hidden.to(dtype), weights, gate_up_proj.to(dtype), down_proj.to(dtype), order, bounds
    )
    return output


def _check_shapes(
    hidden: Tensor, indices: Tensor, weights: Tensor, gate_up_proj: Tensor, down_proj: Tensor
) -> None:
    if down_proj.ndim == 3 and indices.ndim == 2:
        experts, width, inner = down_proj.shape
        if (
            hidden.shape == (len(indices), width)
            and weights.shape == indices.shape
            and gate_up_proj.shape == (experts, 2 * inner, width)
        ):
            return
    given = [list(tensor.shape) for tensor in (hidden, indices, weights, gate_up_proj, down_proj)]
    raise ValueError(f"expected shapes [T, d], [T, K], [T, K], [E, 2n, d], [E, d, n]; got {given}")


_forward = torch.library.custom_op("moe_train::experts", experts_torch.forward, mutates_args=())
_backward = torch.library.custom_op(
    "moe_train::experts_backward", experts_torch.backward, mutates_args=()
)


@_forward.register_fake
def _forward_shapes(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, order: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), hidden.new_empty(order.shape[0], gate_up.shape[1])


@_backward.register_fake
def _backward_shapes(grad: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:4])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient the size of H


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors), None, None


_forward.register_autograd(_differentiate, setup_context=_save)

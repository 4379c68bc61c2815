"""The expert op on torch's grouped matrix product. Shapes are those of `experts.py`."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from moe_train_kernels.activations import activate
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import Destination
from moe_train_kernels.matrices import Quantized
from moe_train_kernels.row_blocks import product_in_blocks, stored_blocks
from moe_train_kernels.slots import slot_positions, sorted_slots
from moe_train_kernels.stacks import Problem, Stack

_ALIGNMENT = 8  # elements; the product needs rows of whole multiples of 16 bytes
DECODED_PARTS = 16  # in which a quantised stack is decoded, each with some rows of every expert
_MOST_GROUPS = 1023  # that CUDA's kernel takes


def check(device: torch.device, dtype: torch.dtype) -> None:
    if dtype == torch.float64:
        raise Unavailable("it has no float64")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable("it needs compute capability 8.0")


def waits_for_host(device: torch.device, dtype: torch.dtype) -> bool:
    """Where torch has no grouped kernel, it reads the offsets and loops over the experts."""
    if device.type != "cuda":
        return False
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)


def check_experts(device: torch.device, dtype: torch.dtype, experts: int) -> None:
    if has_too_many_groups(device, dtype, experts):
        raise Unavailable(f"it takes at most {_MOST_GROUPS:,} experts on a GPU, not {experts:,}")


def has_too_many_groups(device: torch.device, dtype: torch.dtype, experts: int) -> bool:
    has_kernel = device.type == "cuda" and not waits_for_host(device, dtype)
    return has_kernel and experts > _MOST_GROUPS


class _Groups(NamedTuple):
    """What every product of a pass needs from `bounds`, worked out once."""

    ends: Tensor  # [E] in int32
    filled: Tensor  # [S, 1]

    @classmethod
    def of(cls, p: Problem) -> "_Groups":
        check_experts(p.hidden.device, p.hidden.dtype, len(p.bounds) - 1)
        slots = torch.arange(len(p.order), device=p.order.device)
        return cls(p.bounds[1:].int(), (slots < p.bounds[-1])[:, None])


def forward(p: Problem) -> tuple[Tensor, Tensor]:
    tokens, scales = sorted_slots(p.weights, p.order, p.hidden.dtype)
    groups = _Groups.of(p)
    projected = _project(p.hidden[tokens], p.gate_up, groups)
    if p.variant.biased:
        projected += _rows_product(torch.ones_like(scales), p.bias[:, None], groups)
    outputs = _project(activate(p.variant, projected)[0] * scales, p.down, groups)
    return outputs[slot_positions(p.order).view(p.weights.shape)].sum(1), projected


def backward(p: Problem, grad: Tensor, projected: Tensor, into: Destination | None) -> list[Tensor]:
    hidden, weights, gate_up, down, order, *_ = p
    tokens, scales = sorted_slots(weights, order, hidden.dtype)
    groups, grad_outputs = _Groups.of(p), grad[tokens]
    activation, activate_back = activate(p.variant, projected)
    scaled = activation * scales if into or down.rank else activation
    grad_activation, *down_factors = _project_back(grad_outputs, scaled, down, groups)
    grad_scales = (grad_activation * activation).sum(1, dtype=torch.float32)
    grad_projected = activate_back(grad_activation.mul_(scales))
    inputs = hidden[tokens] if into or gate_up.rank else hidden
    grad_inputs, *factors = _project_back(grad_projected, inputs, gate_up, groups)
    factors += down_factors
    if p.variant.biased:
        factors.append(_weight_product(torch.ones_like(scales), grad_projected, groups))
    else:
        factors.append(torch.empty_like(p.bias[:, None]))
    busy = (p.bounds.diff() > 0)[:, None, None]  # torch's kernel does not write the others' sums
    if into:
        pairs = (grad_projected, inputs, into.gate_up), (grad_outputs, scaled, into.down)
        for *sides, total in pairs:
            left, right = reversed(sides) if p.variant.transposed else sides
            into.deliver(_weight_product(left, right, groups).where(busy, 0), total)
    *factors, grad_bias = (x.where(busy, 0) if x.numel() else x for x in factors)
    positions = slot_positions(order).view(weights.shape)
    return [grad_inputs[positions].sum(1), grad_scales[positions], *factors, grad_bias[:, 0]]


def _project(rows: Tensor, stack: Stack, groups: _Groups) -> Tensor:
    product = _times_weight(rows, stack, groups, is_backward=False)
    if stack.rank:
        product += _rows_product(_rows_product(rows, stack.a.mT, groups), stack.b.mT, groups)
    return product


def _project_back(grad: Tensor, inputs: Tensor, stack: Stack, groups: _Groups) -> list[Tensor]:
    """The gradients of `_project`'s rows, `inputs`, and of the adapter, which alone reads them."""
    product = _times_weight(grad, stack, groups, is_backward=True)
    if not stack.rank:
        return [product, *map(torch.empty_like, stack.factors)]
    thin, reduced = _rows_product(grad, stack.b, groups), _rows_product(inputs, stack.a.mT, groups)
    product += _rows_product(thin, stack.a, groups)
    return [product, _weight_product(thin, inputs, groups), _weight_product(grad, reduced, groups)]


def _times_weight(rows: Tensor, stack: Stack, groups: _Groups, is_backward: bool) -> Tensor:
    """Return rows times W', or in backward times W. A quantised stack is decoded in parts."""
    if not isinstance(stack.weight, Quantized):
        weight = stack.expanded(rows.dtype)
        return _rows_product(rows, weight if is_backward else weight.mT, groups)
    height = stack.weight.rows.shape[1]
    size = -(-height // (DECODED_PARTS * _ALIGNMENT)) * _ALIGNMENT
    return product_in_blocks(
        rows,
        stored_blocks(stack.weight, rows.dtype, size),
        rows_are_depth=is_backward != stack.is_stored_transposed,
        multiply=partial(_rows_product, groups=groups),
    )


def _rows_product(rows: Tensor, matrices: Tensor, groups: _Groups) -> Tensor:
    """[S, a] and [E, a, b] -> [S, b], zeroing the empty slots that torch leaves unwritten."""
    width = matrices.shape[2]
    if any(size % _ALIGNMENT for size in matrices.shape[1:]):
        matrices = pad(matrices, (0, -width % _ALIGNMENT, 0, -matrices.shape[1] % _ALIGNMENT))
    product = grouped_mm(_aligned(rows), at_aligned_address(matrices), offs=groups.ends)[:, :width]
    return product.where(groups.filled, 0)


def _weight_product(left: Tensor, right: Tensor, groups: _Groups) -> Tensor:
    """[S, a] and [S, b] -> [E, a, b], with an idle expert's part unwritten."""
    product: Tensor = grouped_mm(_aligned(left).T, _aligned(right), offs=groups.ends)
    return product[:, : left.shape[1], : right.shape[1]]


def _aligned(rows: Tensor) -> Tensor:
    extra = -rows.shape[1] % _ALIGNMENT
    return at_aligned_address((pad(rows, (0, extra)) if extra else rows).contiguous())


def at_aligned_address(tensor: Tensor) -> Tensor:
    """CUDA's kernel needs 16 bytes. A weight in ZeRO's flat buffer may start anywhere."""
    return tensor.clone() if tensor.is_cuda and tensor.data_ptr() % 16 else tensor

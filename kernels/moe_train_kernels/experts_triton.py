"""The expert op in Triton: tunes and launches `triton_kernels.py`. Shapes are `experts.py`'s."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from moe_train_kernels import triton_kernels as kernels
from moe_train_kernels.availability import Unavailable
from moe_train_kernels.destinations import Destination
from moe_train_kernels.slots import slot_positions

# BM, BN, BK, warps and stages. The first fits every GPU, and is used when nothing may be timed.
TILINGS = [
    (64, 64, 32, 4, 2),
    (64, 128, 64, 4, 4),
    (128, 64, 64, 4, 4),
    (128, 64, 64, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 128, 64, 8, 4),
    (128, 256, 64, 8, 3),
]
_SCALE_TILE = 64  # `down_backward`'s BN, which its caller must know
_SUM_TILE = 1024


def check(device: torch.device, dtype: torch.dtype) -> None:
    if triton.knobs.runtime.interpret:
        if dtype not in (torch.float32, torch.float16):
            raise Unavailable("Triton's interpreter multiplies only fp32 and fp16 correctly")
    elif device.type != "cuda" or dtype == torch.float64:
        raise Unavailable("it is for fp32, bf16 and fp16 on a GPU")


def forward(
    hidden: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, order: Tensor, bounds: Tensor
) -> tuple[Tensor, Tensor]:
    experts, width, inner = down.shape
    projected, activation = (hidden.new_empty(len(order), size) for size in (2 * inner, inner))
    tensors = hidden, weights, gate_up, order, bounds, projected, activation
    sizes = experts, weights.shape[1], width, inner
    _launch_by_slot(kernels.gate_up_forward, order, bounds, inner, *tensors, *sizes)
    return _product_by_token(activation, down.mT, order, bounds, weights.shape), projected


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
    experts, width, inner = down.shape
    grad_projected, activation = torch.empty_like(projected), hidden.new_empty(len(order), inner)
    parts = hidden.new_zeros(*weights.shape, triton.cdiv(inner, _SCALE_TILE), dtype=torch.float32)
    tensors = grad, weights, down, projected, order, bounds, grad_projected, activation, parts
    sizes = experts, weights.shape[1], width, inner
    _launch_by_slot(kernels.down_backward, order, bounds, inner, *tensors, *sizes)
    if into:
        _weight_product(grad_projected, hidden, order, bounds, into.modes, into.gate_up)
        _weight_product(activation, grad, order, bounds, into.modes, into.down.mT)
    grad_hidden = _product_by_token(grad_projected, gate_up, order, bounds, weights.shape)
    return grad_hidden, parts.sum(2).to(weights.dtype)


def _product_by_token(
    rows: Tensor, matrices: Tensor, order: Tensor, bounds: Tensor, shape: torch.Size
) -> Tensor:
    """[S, a] and [E, a, d] -> [T, d]."""
    (tokens, top_k), (experts, _, width) = shape, matrices.shape
    by_slot, output = rows.new_empty(len(order), width), rows.new_empty(tokens, width)
    arguments = rows, matrices, bounds, by_slot, *matrices.shape, *matrices.stride()[1:]
    _launch_by_slot(kernels.rows_product, order, bounds, width, *arguments)
    kernels.sum_by_token[tokens, triton.cdiv(width, _SUM_TILE)](
        by_slot, slot_positions(order), bounds, output, experts, top_k, width, BN=_SUM_TILE
    )
    return output


def _weight_product(
    by_slot: Tensor, by_token: Tensor, order: Tensor, bounds: Tensor, modes: Tensor, output: Tensor
) -> None:
    experts, inner, width = output.shape
    sizes = len(order) // len(by_token), inner, width, *output.stride()[1:]

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(inner, meta["BM"]) * triton.cdiv(width, meta["BN"]), experts

    _launch(kernels.weight_product, grid, by_slot, by_token, order, bounds, modes, output, *sizes)


def _launch_by_slot(
    kernel: Any, order: Tensor, bounds: Tensor, columns: int, *arguments: Any
) -> None:
    experts = len(bounds) - 1

    def grid(meta: dict[str, int]) -> tuple[int]:  # each expert may end in a part-filled tile
        return ((len(order) // meta["BM"] + experts) * triton.cdiv(columns, meta["BN"]),)

    _launch(kernel, grid, *arguments, BLOCK_E=triton.next_power_of_2(experts))


def _launch(kernel: Any, grid: Any, *arguments: Any, **constants: int) -> None:
    timed = not (triton.knobs.runtime.interpret or torch.are_deterministic_algorithms_enabled())
    tf32 = arguments[0].is_cuda and torch.backends.cuda.matmul.allow_tf32
    _tuned(kernel, timed)[grid](*arguments, PRECISION="tf32" if tf32 else "ieee", **constants)


def tilings_for(kernel: Any) -> list[tuple[int, int, int, int, int]]:
    if kernel is kernels.down_backward:
        return [tiling for tiling in TILINGS if tiling[1] == _SCALE_TILE]
    # Two accumulators of the widest tile would not fit in the registers.
    return TILINGS[:-1] if kernel is kernels.gate_up_forward else TILINGS


@functools.cache
def _tuned(kernel: Any, timed: bool) -> Any:
    configs = [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps, stages in tilings_for(kernel)[: None if timed else 1]
    ]
    # Not the number of tokens, which changes at every step under expert parallelism.
    key = [name for name in ("experts", "depth", "width", "inner") if name in kernel.arg_names]
    # Tuning runs a kernel many times, and this one may add to its output.
    restored = ["outputs"] if kernel is kernels.weight_product else None
    return triton.autotune(configs, key, restore_value=restored)(kernel)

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
from moe_train_kernels.triton_tilings import SCALE_TILE, Tiling, row_tile, tilings_for

_LEAST_SHARED_BYTES = 48 * 1024
_REGISTERS = 255  # all that a thread can have; left to itself, ptxas spills to stay within 128


def check(device: torch.device, dtype: torch.dtype) -> None:
    if triton.knobs.runtime.interpret:
        if device.type == "cpu" and dtype not in (torch.float32, torch.float16):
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
    _launch_by_slot(kernels.gate_up_forward, order, down.shape, *tensors, *sizes)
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
    parts = hidden.new_zeros(*weights.shape, triton.cdiv(inner, SCALE_TILE), dtype=torch.float32)
    tensors = grad, weights, down, projected, order, bounds, grad_projected, activation, parts
    sizes = experts, weights.shape[1], width, inner
    _launch_by_slot(kernels.down_backward, order, down.shape, *tensors, *sizes)
    if into:
        tokens = order // weights.shape[1]
        _weight_product(grad_projected, hidden[tokens], bounds, into.modes, into.gate_up)
        _weight_product(activation, grad[tokens], bounds, into.modes, into.down.mT)
    grad_hidden = _product_by_token(grad_projected, gate_up, order, bounds, weights.shape)
    return grad_hidden, parts.sum(2).to(weights.dtype)


def _product_by_token(
    rows: Tensor, matrices: Tensor, order: Tensor, bounds: Tensor, shape: torch.Size
) -> Tensor:
    """[S, a] and [E, a, d] -> [T, d]."""
    (tokens, top_k), (experts, _, width) = shape, matrices.shape
    by_slot, output = rows.new_empty(len(order), width), rows.new_empty(tokens, width)
    arguments = rows, matrices, bounds, by_slot, *matrices.shape, *matrices.stride()[1:]
    _launch_by_slot(kernels.rows_product, order, matrices.shape, *arguments)
    m, n = row_tile(width)
    arguments = by_slot, slot_positions(order), bounds, output, experts, tokens, top_k, width
    grid = triton.cdiv(tokens, m), triton.cdiv(width, n)
    kernels.sum_by_token[grid](*arguments, BM=m, BN=n, num_warps=8)
    return output


def _weight_product(
    left: Tensor, right: Tensor, bounds: Tensor, modes: Tensor, output: Tensor
) -> None:
    experts, inner, width = output.shape

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(inner, meta["BM"]) * triton.cdiv(width, meta["BN"]), experts

    arguments = left, right, bounds, modes, output, inner, width, *output.stride()[1:]
    _launch(kernels.weight_product, grid, len(left), output.shape, *arguments)


def _launch_by_slot(kernel: Any, order: Tensor, shape: torch.Size, *arguments: Any) -> None:
    """`shape` is [E, a, b], for a product from a columns to b."""
    experts, _, columns = shape

    def grid(meta: dict[str, int]) -> tuple[int]:  # each expert may end in a part-filled tile
        return ((len(order) // meta["BM"] + experts) * triton.cdiv(columns, meta["BN"]),)

    _launch(kernel, grid, len(order), shape, *arguments, BLOCK_E=triton.next_power_of_2(experts))


def _launch(
    kernel: Any, grid: Any, slots: int, shape: torch.Size, *arguments: Any, **constants: int
) -> None:
    first, (experts, *widths) = arguments[0], shape
    aligned = not any(width % 16 for width in widths)
    tilings = tilings_for(kernel.__name__, first.itemsize, aligned, _shared_bytes(first.device))
    if triton.knobs.runtime.interpret or torch.are_deterministic_algorithms_enabled():
        tilings = tilings[:1]
    # In powers of four, since the slots change at every step under expert parallelism.
    load = (slots // experts).bit_length() // 2
    tf32 = first.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tuner = _tuner(kernel, tuple(tilings), shape, load)
    tuner[grid](*arguments, PRECISION="tf32" if tf32 else "ieee", **constants)


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _LEAST_SHARED_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.cache
def _tuner(kernel: Any, tilings: tuple[Tiling, ...], *problem: object) -> Any:
    """One for each size of problem, so that a small one's tiling is not kept for a large one."""
    configs = [
        triton.Config({"BM": m, "BN": n, "BK": k}, warps, stages, maxnreg=_REGISTERS)
        for m, n, k, warps, stages in tilings
    ]
    # Tuning runs a kernel many times, and this one may add to its output.
    restored = ["outputs"] if kernel is kernels.weight_product else None
    strides = [name for name in kernel.arg_names if name.endswith("_step")]
    return triton.autotune(configs, strides, restore_value=restored)(kernel)

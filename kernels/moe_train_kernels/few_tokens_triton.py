"""The ops of `few_tokens.py` in Triton: one launch for the dense op, and four for the experts."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from moe_train_kernels import triton_few_tokens as kernels
from moe_train_kernels.affine import Affine
from moe_train_kernels.experts_triton import sum_by_token
from moe_train_kernels.matrices import Quantized
from moe_train_kernels.precision import dot_precision, on_device_of
from moe_train_kernels.tile_formats import tile_format
from moe_train_kernels.triton_tilings import (
    FEW_DENSE_TOKENS,
    RANK_TILE,
    few_tokens_tiling,
    most_registers,
)
from moe_train_kernels.variants import Variant

_SLOT_TILE = 16  # the fewest rows that a tensor core takes
_LEAST_SORTED = 256  # slots that the sort is compiled for


@dataclass(frozen=True)
class Layout:
    """The sizes of an `Affine`, as the constants of a kernel."""

    inputs: int
    outputs: int
    input_step: int  # in a plain matrix
    output_step: int
    rank: int
    padded_rank: int


def linear(rows: Tensor, affine: Affine) -> Tensor:
    """Return the map of at most `FEW_DENSE_TOKENS` rows [T, in]."""
    output = rows.new_empty(len(rows), affine.outputs)
    options = _options(affine, rows, FEW_DENSE_TOKENS)
    grid = (triton.cdiv(affine.outputs, options["BN"]),)
    with on_device_of(rows):
        kernels.dense_of_few[grid](rows.contiguous(), output, len(rows), **options)
    return output


def experts(
    hidden: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Affine,
    down: Affine,
    variant: Variant,
) -> Tensor:
    """Return what `swiglu_experts` does."""
    count = down.matrix.shape[0]
    slots = indices.numel()
    row_tiles = min(slots, slots // _SLOT_TILE + count)  # each expert may end in a part-filled one
    activation = hidden.new_empty(slots, down.inputs)
    by_slot = hidden.new_empty(slots, down.outputs, dtype=torch.float32)

    def launch(kernel: Any, columns: int, *arguments: Any, **options: Any) -> None:
        grid = (row_tiles * triton.cdiv(columns, options["BN"]),)
        kernel[grid](*arguments, experts=count, BLOCK_E=triton.next_power_of_2(count), **options)

    with on_device_of(hidden):
        order, positions, bounds = _sort(indices, count)
        ups = down.inputs if variant.gated and not variant.interleaved else 0
        tensors = hidden.contiguous(), order, bounds, activation
        options = _options(gate_up, hidden, _SLOT_TILE, ups) | {"top_k": indices.shape[1]}
        launch(kernels.gate_up_of_few, down.inputs, *tensors, V=variant, **options)
        routed = activation, weights.contiguous(), order, bounds, by_slot
        launch(kernels.down_of_few, down.outputs, *routed, **_options(down, hidden, _SLOT_TILE))
        return sum_by_token(by_slot, positions, bounds, hidden.dtype)


def _sort(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `order`, the positions [T, K] and the `bounds` of `slots.py`, in one launch."""
    slots = indices.numel()
    shapes = (slots,), indices.shape, (experts + 1,)
    order, positions, bounds = (indices.new_empty(shape, dtype=torch.int64) for shape in shapes)
    block = triton.next_power_of_2(max(slots, _LEAST_SORTED))
    tensors = indices.contiguous(), order, positions, bounds
    kernels.sort_few[(experts + 1,)](*tensors, slots, experts, BLOCK_S=block)
    return order, positions, bounds


def _options(affine: Affine, rows: Tensor, tokens: int, ups: int = 0) -> dict[str, Any]:
    """Return a kernel's arguments for the map, whose up projections begin at output `ups`."""
    affine = affine.as_stored()
    matrix = affine.matrix
    format = None
    if isinstance(matrix, Quantized):
        matrix = matrix._replace(rows=matrix.rows.contiguous())
        rows_are_depth = affine.is_transposed != matrix.is_flipped
        format = tile_format(matrix, rows_are_depth, offset=ups if rows_are_depth else 0)
        matrix = matrix.rows.view(torch.uint8)
    assert isinstance(matrix, Tensor)
    inputs, outputs, rank = affine.inputs, affine.outputs, affine.rank
    steps = (outputs, 1) if affine.is_transposed else (1, inputs)
    layout = Layout(inputs, outputs, *steps, rank, triton.next_power_of_2(max(rank, RANK_TILE)))
    a, b = (factor.contiguous() for factor in affine.lora) if affine.lora and rank else (None, None)
    aligned = not (inputs % 16 or outputs % 16 or ups % 16)
    m, n, k, warps, stages = few_tokens_tiling(tokens, rows.itemsize, aligned, rank)
    return {
        "matrix": matrix.contiguous(),
        "a": a,
        "b": b,
        "bias": None if affine.bias is None else affine.bias.contiguous(),
        "scale": float(affine.lora_scale),
        "L": layout,
        "F": format,
        "PRECISION": dot_precision(rows),
        "BM": m,
        "BN": n,
        "BK": k,
        "num_warps": warps,
        "num_stages": stages,
        "maxnreg": most_registers(warps),
    }

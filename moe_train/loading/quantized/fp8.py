"""FP8 with a scale for each block, as DeepSeek has it, or each matrix. Experts may be in FP4."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import FineGrainedFP8Config

from moe_train.loading.files.stored import Packed, StoredTensors

_PER_BYTE = {"F8_E4M3": 1, "F8_E5M2": 1, "I8": 2}  # I8 holds two FP4 codes
_OF_ACTIVATIONS = ("activation_scale", "qscale_act", "input_scale", "output_scale")


def find_fp8(stored: StoredTensors, settings: dict[str, Any]) -> dict[str, Packed]:
    declared = FineGrainedFP8Config(weight_block_size=settings.get("weight_block_size"))
    packed = {}
    for key, (_, shape, dtype) in stored.items():
        if dtype not in _PER_BYTE and f"{key}_scale_inv" not in stored:
            continue
        module = key.removesuffix(".weight")
        names = f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"
        if (scale := next((name for name in names if name in stored), None)) is None:
            raise ValueError(f"{names[0]} is missing")
        if dtype not in _PER_BYTE or len(shape) < 2:
            raise ValueError(f"{key} has scales, but is no matrix of 8-bit codes")
        shape = [*shape[:-1], shape[-1] * _PER_BYTE[dtype]]
        block = _block(key, shape, stored[scale].shape, declared.weight_block_size or (128, 128))
        unused = [f"{key}_activation_scale", *(f"{module}.{end}" for end in _OF_ACTIVATIONS)]
        keys = [key, scale, *(name for name in unused if name in stored)]
        packed[key] = Packed(shape, keys, partial(_read, stored, key, scale, block))
    return packed


def _block(key: str, shape: list[int], scales: list[int], declared: tuple[int, ...]) -> list[int]:
    """Return the size of the blocks that share a scale. Only the declared size may be cut short."""
    stack = shape[:-2]
    sizes = shape[-2:]
    if scales in ([], [1], stack):
        return sizes
    grid = scales[-2:]
    if scales[:-2] == stack and len(grid) == 2 and all(grid):
        if grid == [math.ceil(n / size) for n, size in zip(sizes, declared, strict=True)]:
            return list(declared)
        if not any(n % count for n, count in zip(sizes, grid, strict=True)):
            return [n // count for n, count in zip(sizes, grid, strict=True)]
    raise ValueError(f"{key} is {shape}, which scales of {scales} do not cover")


def _read(stored: StoredTensors, key: str, scale: str, block: list[int], rows: slice) -> Tensor:
    _, (*stack, height, _), dtype = stored[key]
    scales = stored.read(scale)
    scales = scales.float() if scales.is_floating_point() else scales  # bytes are exponents
    if scales.ndim < len(stack) + 2:  # one for each matrix
        scales = scales.squeeze().expand(stack)[..., None, None]
    if stack:
        return _expand(stored.read(key, rows), scales[rows], block, _PER_BYTE[dtype])
    start, stop, _ = rows.indices(height)
    first = start // block[0]
    last = math.ceil(stop / block[0])
    top = first * block[0]
    codes = stored.read(key, slice(top, stop))
    return _expand(codes, scales[first:last], block, _PER_BYTE[dtype])[start - top :]


def _expand(codes: Tensor, scales: Tensor, block: list[int], per_byte: int) -> Tensor:
    """Dequantise the codes. transformers needs whole blocks, so those at the edges are padded."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    height, width = codes.shape[-2:]
    right = scales.shape[-1] * block[1] // per_byte - width
    below = scales.shape[-2] * block[0] - height
    codes = pad(codes.view(torch.uint8), (0, right, 0, below)).view(codes.dtype)
    tensors = {"weight": codes, "weight_scale_inv": scales}
    whole: Tensor = Fp8Dequantize(None).convert(tensors)["weight"]
    return whole[..., :height, : width * per_byte]

"""Matrices in 4 or 8 bits, by bitsandbytes' formats and kernels.

A quantised matrix is one integer tensor, whose dtype names its format. Each row has its codes and
then their fp32 scales, so it can be sliced, sharded and saved as any other.
"""

import importlib
import logging
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

FORMATS = {"nf4": torch.uint8, "int8": torch.int8}
NF4_BLOCK = 64  # weights that share a scale; in int8, a row does

_SCALE_BYTES = 4
_BLOCK_BYTES = NF4_BLOCK // 2 + _SCALE_BYTES
_AT_ONCE = 2**20  # weights; the CPU kernels make several wide copies of them


def is_quantized(matrix: Tensor) -> bool:
    return matrix.dtype in FORMATS.values()


def stored_width(width: int, dtype: torch.dtype) -> int:
    if dtype == torch.uint8:
        return width // NF4_BLOCK * _BLOCK_BYTES
    return width + _SCALE_BYTES * (dtype == torch.int8)


def full_shape(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    """Of the matrix that a tensor of this shape and dtype stands for."""
    if dtype == torch.uint8:
        return *shape[:-1], shape[-1] // _BLOCK_BYTES * NF4_BLOCK
    return (*shape[:-1], shape[-1] - _SCALE_BYTES) if dtype == torch.int8 else tuple(shape)


def quantize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., width] -> [..., stored_width], in one of `FORMATS`."""
    width = matrix.shape[-1]
    stored = matrix.new_empty(*matrix.shape[:-1], stored_width(width, dtype), dtype=dtype)
    count = max(1, _AT_ONCE // width)
    parts = matrix.reshape(-1, width).split(count), stored.flatten(0, -2).split(count)
    for rows, into in zip(*parts, strict=True):
        if dtype == torch.uint8:
            codes, scales = _ops().quantize_4bit(rows.float(), NF4_BLOCK, "nf4", dtype)
        else:
            codes, scales, _ = _ops().int8_vectorwise_quant(rows.float())
            codes = codes.where(scales[:, None] > 0, 0)
        torch.cat(
            [part.reshape(len(rows), -1).view(dtype) for part in (codes, scales)], 1, out=into
        )
    return stored


def expand(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """In that floating-point dtype, whether it is quantised or not."""
    if not is_quantized(matrix):
        return matrix.to(dtype)
    shape, rows = full_shape(matrix.shape, matrix.dtype), matrix.flatten(0, -2)
    cut = shape[-1] // 2 if matrix.dtype == torch.uint8 else shape[-1]
    codes, scales = rows[:, :cut], rows[:, cut:].flatten().clone().view(torch.float32)
    if matrix.dtype == torch.uint8:
        kind = dtype if dtype.itemsize == 2 else torch.float32  # it has no float64
        whole = _ops().dequantize_4bit(codes.contiguous(), scales, NF4_BLOCK, "nf4", shape, kind)
    else:
        whole = _ops().int8_vectorwise_dequant(codes, scales)
    expanded: Tensor = whole.to(dtype).view(shape)
    return expanded


@torch.compiler.assume_constant_result
def load_bitsandbytes() -> None:
    """On some CPUs its import would fetch and run a kernel from the hub, of no use to us.

    It has no switch for that, so the package that fetches is hidden from it meanwhile.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would say so
    fetcher = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": fetcher} if fetcher else {})


def _ops() -> Any:
    load_bitsandbytes()
    return torch.ops.bitsandbytes

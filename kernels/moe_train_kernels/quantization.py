"""Matrices in 4 or 8 bits, in bitsandbytes' formats.

A quantised matrix is one integer tensor, whose dtype names its format. Each row has its codes and
then their fp32 scales, so it can be sliced, sharded and saved as any other.
"""

import functools
import importlib
import logging
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_train_kernels.formats import INT8, NF4, Encoding
from moe_train_kernels.matrices import Quantized, Weight

FORMATS = {"nf4": torch.uint8, "int8": torch.int8}
NF4_BLOCK = 64  # weights that share a scale; in int8, a row does

_INT8_MAX = 127.0
_SCALE_BYTES = 4
_BLOCK_BYTES = NF4_BLOCK // 2 + _SCALE_BYTES
_AT_ONCE = 2**20  # weights; quantising makes several wide copies of them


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
    """[..., width] -> [..., stored_width], in one of `FORMATS`, on the matrix's device.

    Every device gives the same bytes, which are those of bitsandbytes on a CPU. Its CUDA kernels
    are not used, since they are other code, and the one for int8 takes only fp16.
    """
    width = matrix.shape[-1]
    stored = matrix.new_empty(*matrix.shape[:-1], stored_width(width, dtype), dtype=dtype)
    encode = _nf4_codes if dtype == torch.uint8 else _int8_codes
    count = max(1, _AT_ONCE // width)
    parts = matrix.reshape(-1, width).split(count), stored.flatten(0, -2).split(count)
    for rows, into in zip(*parts, strict=True):
        codes, scales = encode(rows.float())
        torch.cat(
            [part.reshape(len(rows), -1).view(dtype) for part in (codes, scales)], 1, out=into
        )
    return stored


def _int8_codes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and each row's largest magnitude."""
    scales = rows.abs().amax(1, keepdim=True)
    codes = (rows * (_INT8_MAX / scales)).round()
    return codes.where(scales > 0, 0).to(torch.int8), scales


def _nf4_codes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest levels' numbers, two to a byte, and each block's largest magnitude."""
    blocks = rows.reshape(-1, NF4_BLOCK)
    scales = blocks.abs().amax(1, keepdim=True)
    scaled = blocks * scales.clamp_min(1e-38).reciprocal()
    codes = torch.bucketize(scaled, _nf4_midpoints(rows.device), out_int32=True).to(torch.uint8)
    return codes[:, ::2] << 4 | codes[:, 1::2], scales


@functools.cache
def _nf4_midpoints(device: torch.device) -> Tensor:
    load_bitsandbytes()
    from bitsandbytes.functional import get_4bit_type

    levels: Tensor = get_4bit_type("nf4", device="cpu")
    return ((levels[:-1] + levels[1:]) / 2).to(device)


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
    elif dtype.itemsize > 2:
        whole = (codes * scales[:, None]).mul_(1 / _INT8_MAX)  # in bitsandbytes' order
    else:
        # A GPU multiplies in fp32 and rounds as it writes, so it holds no wider copy.
        whole = torch.empty(codes.shape, dtype=dtype, device=codes.device)
        torch.mul(codes, scales[:, None] / _INT8_MAX, out=whole)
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


def wrapped(matrix: Weight) -> Weight:
    """Return a bare integer tensor as the `Quantized` that its dtype stands for."""
    if not (isinstance(matrix, Tensor) and is_quantized(matrix)):
        return matrix
    format = NF4 if matrix.dtype == torch.uint8 else INT8
    return Quantized(matrix, Encoding(format, full_shape(matrix.shape, matrix.dtype)[-1]))

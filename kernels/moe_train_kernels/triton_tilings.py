"""The tiles that the tuner may try. None spills registers, or outgrows its GPU's shared memory."""

import functools
from typing import NamedTuple

from moe_train_kernels.variants import SWIGLU, Variant


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


SCALE_TILE = 64  # `down_backward`'s n, which its caller must know
RANK_TILE = 16  # the least depth that a tensor core takes
# With more tokens, every tile of them would decode a dense matrix again. Once is cheaper.
FEW_DENSE_TOKENS = 32
FEW_TOKENS_RANK = 32  # the largest of an adapter, whose thin product a tile holds whole
_ROW_TILE = 4096
_NORM_TILE = 1024

# The first of each is the one used when nothing may be timed.
_SAFE = Tiling(32, 64, 16, 8, 2)
_FP32 = [Tiling(64, 64, 32, 8, 3), Tiling(32, 64, 32, 8, 3)]
_PLAIN = [
    Tiling(64, 128, 64, 4, 3),
    Tiling(64, 64, 32, 4, 4),
    Tiling(128, 64, 64, 4, 4),
    Tiling(128, 128, 32, 8, 4),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 128, 64, 8, 4),
]
_SIXTEEN_BIT = {
    "gate_up_forward": [  # it has two accumulators
        Tiling(64, 64, 64, 4, 3),
        Tiling(128, 64, 32, 8, 4),
        Tiling(128, 64, 64, 8, 3),
        Tiling(128, 64, 64, 8, 4),
    ],
    "down_backward": [  # its epilogue holds several more tiles
        Tiling(64, 64, 64, 8, 3),
        Tiling(64, 64, 64, 8, 4),
        Tiling(128, 64, 64, 8, 3),
        Tiling(128, 64, 64, 8, 4),
    ],
    "rows_product": _PLAIN,
    "weight_product": _PLAIN,
}
# Only from sm_90 on, whose tensor cores read shared memory, do these leave enough registers.
_SM_90_SHARED_BYTES = 227 * 1024
_WIDE = {
    "gate_up_forward": [Tiling(128, 64, 64, 4, 3), Tiling(128, 128, 64, 8, 4)],
    "rows_product": [Tiling(128, 256, 64, 8, 3), Tiling(128, 256, 64, 8, 4)],
    "down_backward": [Tiling(64, 64, 64, 4, 3)],
}
_DECODING = [Tiling(32, 64, 64, 4, 3), Tiling(64, 64, 32, 8, 3)]
_SM_90_DECODING = {
    "gate_up_forward": [Tiling(64, 64, 64, 4, 3), Tiling(128, 64, 64, 8, 3)],
    "down_backward": [Tiling(64, 64, 64, 8, 3), Tiling(64, 64, 128, 8, 3)],
    "rows_product": [
        Tiling(64, 64, 64, 4, 3),
        Tiling(128, 64, 64, 4, 3),
        Tiling(256, 128, 64, 8, 3),
    ],
}


@functools.cache
def tilings_for(
    kernel: str,
    itemsize: int,
    aligned: bool,
    shared_bytes: int,
    adapted: bool = False,
    variant: Variant = SWIGLU,
) -> list[Tiling]:
    """Without `aligned` widths, multiples of 16, each element needs an address of its own."""
    if not aligned:
        return [_SAFE]
    matrices = 2 if kernel == "gate_up_forward" else 1
    wide = _WIDE.get(kernel, []) if shared_bytes >= _SM_90_SHARED_BYTES else []
    narrow, fp32 = _SIXTEEN_BIT[kernel], _FP32
    if kernel == "gate_up_forward":  # beside two accumulators, larger ones would spill
        wide, fp32 = wide if variant == SWIGLU and not adapted else [], _FP32[1:]
        if variant.transposed and not variant.interleaved and shared_bytes < _SM_90_SHARED_BYTES:
            narrow = [tiling for tiling in narrow if tiling.k <= 32]
    if kernel == "down_backward" and variant != SWIGLU:  # its epilogue holds yet more tiles
        narrow, wide, fp32 = narrow[:2], [], _FP32[1:]
    return [
        tiling
        for tiling in (narrow + wide if itemsize == 2 else fp32)
        if tiling.stages * tiling.k * (tiling.m + matrices * tiling.n) * itemsize <= shared_bytes
    ] or [_SAFE]


@functools.cache
def decoding_tilings(kernel: str, itemsize: int, aligned: bool, shared_bytes: int) -> list[Tiling]:
    """Return the tilings of a kernel that decodes its matrix, which takes many more registers."""
    if not aligned or itemsize != 2:
        return [_SAFE]
    return _SM_90_DECODING[kernel] if shared_bytes >= _SM_90_SHARED_BYTES else _DECODING


def few_tokens_tiling(tokens: int, itemsize: int, aligned: bool, rank: int) -> Tiling:
    """Return a tiling for that many tokens at a time. It is narrow, so that few fill a GPU."""
    is_deep = aligned and itemsize == 2  # fp32 has no tensor cores, and would spill
    adapted_depth = 64 if tokens <= RANK_TILE else 32  # a large adapter's product takes registers
    depth = 16 if not is_deep else 128 if rank <= RANK_TILE else adapted_depth
    stages = 3 if aligned else 2  # unaligned loads take more registers
    return Tiling(tokens, 32, depth, 4 if aligned else 8, stages)


def row_tile(width: int) -> tuple[int, int]:
    """Rows and columns for a program that streams over rows of that width."""
    columns = min(_ROW_TILE, max(16, 1 << (width - 1).bit_length()))
    return min(64, _ROW_TILE // columns), columns


def norm_tile(width: int) -> tuple[int, int, int]:
    """Return the rows, the columns and the warps of a program that holds both halves of rows."""
    columns = max(16, 1 << ((width - 1) // 2).bit_length())
    rows = max(1, _NORM_TILE // columns)
    return rows, columns, min(32, rows * columns // 256)


def most_registers(warps: int) -> int:
    """Return all that a thread can have. Left to itself, ptxas spills to stay within 128."""
    return min(255, 2**16 // (32 * warps))

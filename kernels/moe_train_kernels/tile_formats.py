"""What a Triton kernel must know of a quantised matrix when it is compiled."""

import functools
import math
from dataclasses import dataclass

from moe_train_kernels.availability import Unavailable
from moe_train_kernels.formats import LEVELS, Encoding
from moe_train_kernels.matrices import Quantized

_LONGEST_SPAN = 1024  # no tile is wider


@dataclass(frozen=True)
class TileFormat:
    """An `Encoding` and how a product goes through it, as the constants of a kernel."""

    codes: str
    levels: tuple[float, ...]
    per_byte: int
    scales: str
    rounding: str
    is_high_first: bool
    has_zeros: bool
    has_global_scale: bool
    multiplier: float
    group: int
    span: int  # a power of two: so many neighbours in any tile share a scale
    height: int
    width: int
    row_bytes: int
    size: int  # of a matrix, in bytes
    global_scale_at: int
    scales_at: int
    zeros_at: int
    is_aligned: bool  # whether a scale can be loaded as one word
    rows_are_depth: bool


def tile_format(matrix: Quantized, rows_are_depth: bool, offset: int = 0) -> TileFormat:
    """Return the constants for a product. Its tiles may also begin `offset` columns further on."""
    is_aligned = not matrix.rows.storage_offset() % 4
    return _tile_format(matrix.encoding, matrix.rows.shape[-2], is_aligned, rows_are_depth, offset)


@functools.cache
def _tile_format(
    encoding: Encoding, height: int, is_aligned: bool, rows_are_depth: bool, offset: int
) -> TileFormat:
    format = encoding.format
    layout = encoding.layout
    if offset % format.per_byte:
        raise Unavailable("it cannot part gate and up projections in the middle of a byte")
    return TileFormat(
        codes=format.codes,
        levels=LEVELS.get(format.codes, ()),
        per_byte=format.per_byte,
        scales=format.scales,
        rounding=format.rounding,
        is_high_first=format.is_high_first,
        has_zeros=format.has_zeros,
        has_global_scale=format.has_global_scale,
        multiplier=1 / format.divisor,
        group=format.group or encoding.width,
        span=math.gcd(_LONGEST_SPAN, format.group, offset if format.group else 0),
        height=height,
        width=encoding.width,
        row_bytes=layout.size,
        size=height * layout.size,
        global_scale_at=layout.global_scale,
        scales_at=layout.scales,
        zeros_at=layout.zeros,
        is_aligned=is_aligned and not (layout.size % 4 or layout.scales % 4),
        rows_are_depth=rows_are_depth,
    )

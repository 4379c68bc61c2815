"""Rounds matrices to a `Format`. Every device gives the same bytes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_train_kernels.formats import (
    BYTE_CODES,
    INT8,
    LEVELS,
    NF4,
    SCALES,
    UINT8_OFFSET,
    Encoded,
    Encoding,
    Format,
)
from moe_train_kernels.matrices import Quantized

NAMED_FORMATS = {"nf4": NF4, "int8": INT8}  # those to which a run may quantise its frozen weights

_AT_ONCE = 2**20  # weights; encoding makes several wide copies of them
_LEAST_SCALE = 1e-38  # whose reciprocal is finite
_E8M0_BIAS = 127


def quantize(matrix: Tensor, format: Format) -> Quantized:
    """Return a matrix or a stack in the held form. nf4 and int8 get bitsandbytes' bytes."""
    encoding = Encoding(format, matrix.shape[-1])
    held = matrix.new_zeros(encoding.held_shape(matrix.shape), dtype=format.dtype)
    count = max(1, _AT_ONCE // encoding.width)
    pieces = matrix.flatten(0, -2).split(count), held.flatten(0, -2).split(count)
    for rows, into in zip(*pieces, strict=True):
        encode(rows, format).pack(into)
    return Quantized(held, encoding)


def encode(
    matrix: Tensor, format: Format, rows_per_scale: int = 1, global_scale: Tensor | None = None
) -> Encoded:
    """Return a matrix [..., R, W] rounded to nearest, with scales that just reach its extremes.

    Args:
        global_scale: [..., 1, 1], if the format has one and it is not to be fitted to this matrix.
    """
    blocks = _blocks(matrix.float(), format, rows_per_scale)
    lowest, highest = _level_range(format)
    if format.has_zeros:
        least = blocks.amin((-3, -1)).clamp(max=0)
        scales = (blocks.amax((-3, -1)).clamp(min=0) - least) / (highest - lowest)
    else:
        scales = blocks.abs().amax((-3, -1)) / (highest / format.divisor)
    if format.has_global_scale and global_scale is None:
        largest = scales.amax((-2, -1), keepdim=True)
        global_scale = torch.finfo(torch.float8_e4m3fn).max / largest.where(largest > 0, 1)
    stored = _stored_scales(scales if global_scale is None else scales * global_scale, format)
    no_codes = matrix.new_empty(0, dtype=torch.uint8)
    scaled = Encoded(format, no_codes, stored, None, global_scale, rows_per_scale)
    if format.has_zeros:
        zeros = lowest - least / scaled.steps().clamp_min(_LEAST_SCALE)
        scaled = scaled._replace(zeros=zeros.round().clamp(lowest, highest).to(torch.int8))
    return recode(matrix, scaled)


def recode(matrix: Tensor, like: Encoded) -> Encoded:
    """Return a matrix rounded to nearest under another's scales, which clip what exceeds them."""
    format = like.format
    blocks = _blocks(matrix.float(), format, like.rows_per_scale)
    per_step = format.divisor / like.steps().clamp_min(_LEAST_SCALE)
    levels = blocks * per_step.clamp(max=torch.finfo().max)[..., :, None, :, None]
    if like.zeros is not None:
        levels += like.zeros[..., :, None, :, None]
    levels = levels.flatten(-2).flatten(-3, -2)[..., : matrix.shape[-2], : matrix.shape[-1]]
    return like._replace(codes=_nearest_codes(levels.contiguous(), format))


def _blocks(matrix: Tensor, format: Format, rows_per_scale: int) -> Tensor:
    """Return [..., rows of scales, rows_per_scale, groups, group], padded with zeros."""
    height, width = matrix.shape[-2:]
    group = format.group or width
    if width % group or height % rows_per_scale:
        matrix = pad(matrix, (0, -width % group, 0, -height % rows_per_scale))
    return matrix.unflatten(-1, (-1, group)).unflatten(-3, (-1, rows_per_scale))


def _level_range(format: Format) -> tuple[float, float]:
    if format.codes in LEVELS:
        return min(LEVELS[format.codes]), max(LEVELS[format.codes])
    dtype = torch.int8 if format.codes == "uint8" else BYTE_CODES[format.codes]
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def _stored_scales(scales: Tensor, format: Format) -> Tensor:
    if format.scales == "e8m0":  # rounded up, so that nothing is clipped
        mantissas, exponents = scales.clamp_min(_LEAST_SCALE).frexp()
        return (exponents - (mantissas == 0.5).int() + _E8M0_BIAS).to(torch.uint8)
    dtype = SCALES[format.scales]
    return scales.clamp(max=torch.finfo(dtype).max).to(dtype)


def _nearest_codes(levels: Tensor, format: Format) -> Tensor:
    """Return the bytes of the codes that are nearest to those values."""
    if format.codes in BYTE_CODES:
        dtype = BYTE_CODES[format.codes]
        levels = levels.clamp(*_level_range(format))
        if not dtype.is_floating_point:
            levels = levels.round() + UINT8_OFFSET * (format.codes == "uint8")
        return levels.to(dtype).view(torch.uint8)
    table = torch.tensor(LEVELS[format.codes], dtype=torch.float32, device=levels.device)
    ascending, codes = table.sort(stable=True)
    places = torch.bucketize(levels, (ascending[:-1] + ascending[1:]) / 2, out_int32=True)
    first, second = codes.to(torch.uint8)[places].unflatten(-1, (-1, 2)).unbind(-1)
    return first << 4 | second if format.is_high_first else second << 4 | first

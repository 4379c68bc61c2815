"""Rounds matrices to a `Format`. Every device gives the same bytes."""

from collections.abc import Iterator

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
    matrix: Tensor,
    format: Format,
    rows_per_scale: int = 1,
    global_scale: Tensor | None = None,
    in_powers_of_two: bool = False,
) -> Encoded:
    """Return a matrix [..., R, W] rounded to nearest, with scales that just reach its extremes.

    Args:
        global_scale: [..., 1, 1], if the format has one and it is not to be fitted to this matrix.
        in_powers_of_two: round the scales up to those, whatever their dtype could hold.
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
    if in_powers_of_two:
        scales = torch.ldexp(torch.ones_like(scales), _exponents_above(scales))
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


def encode_again(matrix: Tensor, old: Encoded, may_rescale: bool = True) -> Encoded:
    """Return a matrix [..., R, W] in the place of an encoded one that it has moved away from.

    Each block takes what is nearest of three: its old bytes, new codes under its old scale, or a
    new scale too. So none ends further from the matrix than it was. With new scales throughout,
    a small change would bring all the noise of a second quantisation.

    The global scale stays, since runtimes need some matrices to share theirs. Scales that were all
    powers of two still are, as DeepGEMM needs.
    """
    assert old.global_scale is None or old.global_scale.shape[-2] == 1
    new = old._replace(
        codes=old.codes.clone(),
        scales=old.scales.clone(),
        zeros=None if old.zeros is None else old.zeros.clone(),
    )
    in_powers_of_two = old.global_scale is None and bool((old.steps().frexp()[0] == 0.5).all())
    for rows, best in _bands(matrix, new):
        candidates = [recode(rows, best)]
        if may_rescale:
            candidates.append(
                encode(rows, old.format, old.rows_per_scale, best.global_scale, in_powers_of_two)
            )
        errors = [_squared_errors(rows, encoded) for encoded in (best, *candidates)]
        least = errors[0]
        for candidate, error in zip(candidates, errors[1:], strict=True):
            _overwrite_blocks(best, candidate, where=error < least)
            least = torch.minimum(least, error)
    return new


def _bands(matrix: Tensor, encoded: Encoded) -> Iterator[tuple[Tensor, Encoded]]:
    """Yield a bounded number of a matrix's rows in whole blocks, with views of their parts."""
    height = encoded.rows_per_scale
    count = max(1, _AT_ONCE // (height * matrix[..., 0, :].numel()))
    for first in range(0, encoded.scales.shape[-2], count):
        blocks = slice(first, first + count)
        rows = slice(first * height, (first + count) * height)
        band = encoded._replace(
            codes=encoded.codes[..., rows, :],
            scales=encoded.scales[..., blocks, :],
            zeros=None if encoded.zeros is None else encoded.zeros[..., blocks, :],
        )
        yield matrix[..., rows, :].float().contiguous(), band


def _squared_errors(matrix: Tensor, encoded: Encoded) -> Tensor:
    """Return each block's sum, shaped as the scales."""
    squares = encoded.decode(torch.float32).sub_(matrix).square_()
    return _blocks(squares, encoded.format, encoded.rows_per_scale).sum((-3, -1))


def _overwrite_blocks(encoded: Encoded, other: Encoded, where: Tensor) -> None:
    """Copy some blocks' codes, scales and zero points. `where` is shaped as the scales."""
    height, width = encoded.codes.shape[-2:]
    group = encoded.format.group // encoded.format.per_byte or width
    by_byte = where.repeat_interleave(encoded.rows_per_scale, -2).repeat_interleave(group, -1)
    encoded.codes.copy_(other.codes.where(by_byte[..., :height, :width], encoded.codes))
    encoded.scales.copy_(other.scales.where(where, encoded.scales))
    if encoded.zeros is not None and other.zeros is not None:
        encoded.zeros.copy_(other.zeros.where(where, encoded.zeros))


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
        return (_exponents_above(scales) + _E8M0_BIAS).to(torch.uint8)
    dtype = SCALES[format.scales]
    return scales.clamp(max=torch.finfo(dtype).max).to(dtype)


def _exponents_above(scales: Tensor) -> Tensor:
    """Return the exponents of the least powers of two that the scales do not exceed."""
    mantissas, exponents = scales.clamp_min(_LEAST_SCALE).frexp()
    return exponents - (mantissas == 0.5).int()


def _nearest_codes(levels: Tensor, format: Format) -> Tensor:
    """Return the bytes of the codes that are nearest to those values."""
    if format.codes in BYTE_CODES:
        dtype = BYTE_CODES[format.codes]
        levels = levels.clamp(*_level_range(format))
        if not dtype.is_floating_point:
            levels = levels.round() + UINT8_OFFSET * (format.codes == "uint8")
        return levels.to(dtype).view(torch.uint8)
    first, second = _nearest_nibbles(levels, format).unflatten(-1, (-1, 2)).unbind(-1)
    return first << 4 | second if format.is_high_first else second << 4 | first


def _nearest_nibbles(levels: Tensor, format: Format) -> Tensor:
    """Return a 4-bit code for each value. In int4 and e2m1, a tie goes to the even one."""
    if format.codes == "int4":
        lowest, highest = _level_range(format)
        return levels.round().clamp_(lowest, highest).sub_(lowest).to(torch.uint8)
    if format.codes == "e2m1":  # its steps are 0.5 up to 2, then 1 up to 4, and then 2
        sizes = levels.abs()
        codes = torch.minimum((2 * sizes).round_(), sizes.round().add_(2))
        codes = torch.minimum(codes, (sizes / 2).round_().add_(4)).clamp_(max=7)
        return codes.to(torch.uint8) | (levels < 0).to(torch.uint8) << 3
    table = torch.tensor(LEVELS[format.codes], dtype=torch.float32, device=levels.device)
    return torch.bucketize(levels, (table[:-1] + table[1:]) / 2, out_int32=True).to(torch.uint8)

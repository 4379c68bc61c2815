"""The Triton code that decodes a matrix in the held form, a tile at a time, as it loads it.

`F` is a `TileFormat`. Floating-point codes are widened by moving their
bits, since GPUs before sm_89 cannot convert them.
"""

import triton
import triton.language as tl


@triton.jit
def decoded_tile(
    matrix, first_row, first_column, F: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """[ROWS, COLUMNS] of the rows as they are held. What lies outside the matrix is finite."""
    r = first_row + tl.arange(0, ROWS)[:, None]
    rows, exists = matrix + r * F.row_bytes, r < F.height
    levels = _levels(rows, exists, first_column, F, COLUMNS)
    SPAN: tl.constexpr = F.span if F.span < COLUMNS else COLUMNS
    columns = first_column + tl.arange(0, COLUMNS // SPAN)[None, :] * SPAN
    groups, inside = columns // F.group, exists & (columns < F.width)
    steps = _scale(rows + F.scales_at, groups, inside, tl.constexpr(F.scales), F.is_aligned)
    if F.has_global_scale:
        divisors = _scale(rows + F.global_scale_at, 0, exists, "fp32", F.is_aligned)
        steps = tl.div_rn(steps, tl.where(exists, divisors, 1.0))
    if F.multiplier != 1.0:
        steps *= F.multiplier
    weights = tl.reshape(levels, (ROWS, COLUMNS // SPAN, SPAN))
    if F.has_zeros:
        zeros = tl.load(rows + F.zeros_at + groups, inside, 0).to(tl.int8, bitcast=True)
        weights -= zeros.to(tl.float32)[:, :, None]
    weights = tl.reshape(weights * steps[:, :, None], (ROWS, COLUMNS))
    if F.rounding == "fp16":
        weights = weights.to(tl.float16)
    elif F.rounding == "bf16" and tl.bfloat16 != DTYPE:  # by its bits, for the interpreter's sake
        bits = weights.to(tl.uint32, bitcast=True)
        weights = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return weights.to(DTYPE)


@triton.jit
def _levels(rows, exists, first_column, F: tl.constexpr, COLUMNS: tl.constexpr):
    """The levels of a tile's codes, in fp32."""
    if F.per_byte == 2:
        at = (first_column >> 1) + tl.arange(0, COLUMNS // 2)[None, :]
        pairs = tl.load(rows + at, exists & (at < F.width // 2), 0)
        low, high = _level(pairs & 15, F), _level(pairs >> 4, F)
        levels = tl.interleave(high, low) if F.is_high_first else tl.interleave(low, high)
    else:
        at = first_column + tl.arange(0, COLUMNS)[None, :]
        levels = _level(tl.load(rows + at, exists & (at < F.width), 0), F)
    return levels


@triton.jit
def _level(codes, F: tl.constexpr):
    wide = codes.to(tl.uint32)
    if F.codes == "int4":
        level = _whole_number(wide, 8)
    elif F.codes == "uint8":
        level = _whole_number(wide, 128)
    elif F.codes == "int8":
        level = _whole_number(wide ^ 128, 128)
    elif F.codes == "e2m1":
        level = _small_float(wide, 2, 1)
    elif F.codes == "e4m3":
        level = _small_float(wide, 4, 3)
    elif F.codes == "e5m2":
        level = _small_float(wide, 5, 2)
    else:
        level = _looked_up(wide, F, 0, 16)
    return level


@triton.jit
def _whole_number(codes, OFFSET: tl.constexpr):
    """A code put into the last bits of 2 ** 23 adds to it, which is faster than a conversion."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + OFFSET)


@triton.jit
def _small_float(codes, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr):
    """In an fp32's fields, a code is too small by a power of two, its subnormal values too."""
    SIGN: tl.constexpr = EXPONENT + MANTISSA
    signed = (codes << (31 - SIGN)).to(tl.int32, bitcast=True) >> (8 - EXPONENT)
    FIELDS: tl.constexpr = ((1 << SIGN) - 1 << (23 - MANTISSA)) - (1 << 31)
    return (signed & FIELDS).to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << (EXPONENT - 1)))


@triton.jit
def _looked_up(codes, F: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 1:
        level = tl.full(codes.shape, F.levels[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        lower = _looked_up(codes, F, FIRST, HALF)
        level = tl.where(codes & HALF != 0, _looked_up(codes, F, FIRST + HALF, HALF), lower)
    return level


@triton.jit
def _scale(start, index, inside, KIND: tl.constexpr, ALIGNED: tl.constexpr):
    """Scales of that kind in fp32. `start` points at the bytes of each row's first."""
    BYTES: tl.constexpr = 4 if KIND == "fp32" else 2 if KIND == "bf16" or KIND == "fp16" else 1
    at = start + index * BYTES
    if ALIGNED and BYTES > 1:
        WORD: tl.constexpr = tl.uint32 if BYTES == 4 else tl.uint16
        bits = tl.load(at.to(tl.pointer_type(WORD)), inside, 0).to(tl.uint32)
    else:
        bits = tl.load(at, inside, 0).to(tl.uint32)
        for byte in tl.static_range(1, BYTES):
            bits |= tl.load(at + byte, inside, 0).to(tl.uint32) << 8 * byte
    if KIND == "fp16":
        scales = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e4m3":
        scales = _small_float(bits, 4, 3)
    else:
        SHIFT: tl.constexpr = 23 if KIND == "e8m0" else 16 if KIND == "bf16" else 0
        scales = (bits << SHIFT).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def right_tile(
    matrix, first_k, first_j, F: tl.constexpr,
    BK: tl.constexpr, BN: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """[BK, BN] of a product's right side, whichever way its rows run."""
    if F.rows_are_depth:
        tile = decoded_tile(matrix, first_k, first_j, F, BK, BN, DTYPE)
    else:
        tile = tl.trans(decoded_tile(matrix, first_j, first_k, F, BN, BK, DTYPE))
    return tile


@triton.jit
def quantized_product(
    rows, filled, matrix, first, depth, F: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A's rows, whose starts `rows` [BM] points at, times BN columns from the `first` on."""
    total = tl.zeros((rows.shape[0], BN), tl.float32)
    for start in range(0, depth, BK):
        k = start + tl.arange(0, BK)
        a = tl.load(rows[:, None] + k[None, :], filled[:, None] & (k < depth)[None, :], 0.0)
        b = right_tile(matrix, start, first, F, BK, BN, a.dtype)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit
def decode_rows(matrix, outputs, F: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """Writes out a whole matrix."""
    first_row, first_column = tl.program_id(0) * BM, tl.program_id(1) * BN
    tile = decoded_tile(matrix, first_row, first_column, F, BM, BN, outputs.dtype.element_ty)
    i, j = first_row + tl.arange(0, BM)[:, None], first_column + tl.arange(0, BN)[None, :]
    tl.store(outputs + i * F.width + j, tile, (i < F.height) & (j < F.width))

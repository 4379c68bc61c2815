"""Number formats of 4 and 8 bits, as data that every back end reads.

A weight is `(level - zero) * scale * factor / divisor`, computed in fp32 and rounded once. Its code
selects the level, and a group of neighbours in a row shares the scale and the zero point.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

# The kernels number the kinds of code and of scale in these orders.
CODES = "int4", "e2m1", "nf4", "int8", "e4m3", "e5m2"
SCALES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,  # a power of two, as the exponent field of an fp32
}

_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
LEVELS = {  # of each 4-bit code
    "int4": tuple(float(level) for level in range(-8, 8)),
    "e2m1": (*_E2M1, *(-level for level in _E2M1)),
    "nf4": (  # quantiles of a normal distribution (Dettmers et al., 2023)
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}
BYTE_CODES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

_FACTOR_BYTES = 4


@dataclass(frozen=True)
class Format:
    """Says what a matrix's codes and scales mean.

    Attributes:
        codes: one of `CODES`.
        scales: one of `SCALES`.
        group: the columns that share a scale, or 0 for a whole row. The last may be cut short.
        has_zeros: each scale has a zero point, in int8.
        has_factor: the scales are multiplied by an fp32 number, one for a row or for the matrix.
        is_high_first: of the two 4-bit codes in a byte, the high one comes first.
        divisor: a constant by which all weights are divided.
        alignment: in bytes, of the rows of the held form, and of what follows their codes.
    """

    codes: str
    scales: str
    group: int
    has_zeros: bool = False
    has_factor: bool = False
    is_high_first: bool = False
    divisor: float = 1.0
    alignment: int = 16

    def __post_init__(self) -> None:
        if self.codes not in CODES:
            raise ValueError(f"the codes must be one of {', '.join(CODES)}, not {self.codes!r}")
        if self.scales not in SCALES:
            raise ValueError(f"the scales must be one of {', '.join(SCALES)}, not {self.scales!r}")
        if self.group < 0 or self.group % self.per_byte:
            raise ValueError(f"a group of {self.group} {self.codes} codes is not whole bytes")

    @property
    def per_byte(self) -> int:
        """How many codes a byte holds."""
        return 2 if self.codes in LEVELS else 1

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the tensor that holds a matrix of this format."""
        return torch.int8 if self.codes == "int8" else torch.uint8

    def groups(self, width: int) -> int:
        """Return how many scales a row of that many weights has."""
        return -(-width // self.group) if self.group else 1


# As bitsandbytes has them. Checkpoints hold their rows, so their layout must stay as it is.
NF4 = Format("nf4", "fp32", 64, is_high_first=True, alignment=1)
INT8 = Format("int8", "fp32", 0, divisor=127.0, alignment=1)

MXFP4 = Format("e2m1", "e8m0", 32)
NVFP4 = Format("e2m1", "e4m3", 16, has_factor=True)


class RowLayout(NamedTuple):
    """Where the parts of a held row begin, in bytes. The codes come first."""

    factor: int
    scales: int
    zeros: int
    size: int  # of the whole row, with its padding


@dataclass(frozen=True)
class Encoding:
    """Says how one integer tensor, the held form, stands for a matrix or a stack of them.

    Each of its rows has all that decodes that row. So it can be sliced, sharded, moved and saved
    as any other tensor.

    Attributes:
        width: the weights in a row.
        is_flipped: the rows are the columns of the weight that the model has.
    """

    format: Format
    width: int
    is_flipped: bool = False

    def __post_init__(self) -> None:
        if self.width % self.format.per_byte:
            raise ValueError(f"a row of {self.width} {self.format.codes} codes is not whole bytes")

    @property
    def layout(self) -> RowLayout:
        format = self.format
        groups = format.groups(self.width)
        factor = _rounded_up(self.width // format.per_byte, format.alignment)
        scales = factor + _FACTOR_BYTES * format.has_factor
        zeros = scales + groups * SCALES[format.scales].itemsize
        size = _rounded_up(zeros + groups * format.has_zeros, format.alignment)
        return RowLayout(factor, scales, zeros, size)

    def held_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the tensor that holds a model's weight of that shape."""
        rows = shape[-1] if self.is_flipped else shape[-2]
        return *shape[:-2], rows, self.layout.size

    def full_shape(self, held_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the model's weight that a held tensor of that shape stands for."""
        *stack, rows, _ = held_shape
        return (*stack, self.width, rows) if self.is_flipped else (*stack, rows, self.width)

    def unpack(self, rows: Tensor) -> "Encoded":
        """Return the parts of held rows. The codes are a view, and the small parts are copies."""
        format = self.format
        layout = self.layout

        def part(start: int, count: int, dtype: torch.dtype) -> Tensor:
            raw = rows[..., start : start + count * dtype.itemsize]
            return raw.flatten().clone().view(dtype).view(*rows.shape[:-1], count)

        groups = format.groups(self.width)
        return Encoded(
            format,
            codes=rows[..., : self.width // format.per_byte].view(torch.uint8),
            scales=part(layout.scales, groups, SCALES[format.scales]),
            zeros=part(layout.zeros, groups, torch.int8) if format.has_zeros else None,
            factor=part(layout.factor, 1, torch.float32) if format.has_factor else None,
        )

    def numbers(self) -> list[float]:
        """Return it as numbers, for a `torch.library` op and for C++, which take no records."""
        format = self.format
        kinds = CODES.index(format.codes), list(SCALES).index(format.scales)
        flags = format.has_zeros, format.has_factor, format.is_high_first
        fields = *kinds, format.group, *flags, format.divisor, format.alignment
        return [float(number) for number in (*fields, self.width, self.is_flipped)]

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Encoding":
        """Return the encoding that gave those `numbers`."""
        codes, scales, group, zeros, factor, high_first, divisor, alignment, width, flip = numbers
        format = Format(
            codes=CODES[int(codes)],
            scales=list(SCALES)[int(scales)],
            group=int(group),
            has_zeros=bool(zeros),
            has_factor=bool(factor),
            is_high_first=bool(high_first),
            divisor=divisor,
            alignment=int(alignment),
        )
        return cls(format, int(width), bool(flip))


class Encoded(NamedTuple):
    """A matrix [..., R, W] as separate parts, which may be views of a file.

    The last dimension of each part is contiguous. G is the number of groups in a row.
    """

    format: Format
    codes: Tensor  # [..., R, W / per_byte] in uint8
    scales: Tensor  # [..., R / rows_per_scale rounded up, G] in the format's dtype for them
    zeros: Tensor | None = None  # in int8, shaped as the scales
    factor: Tensor | None = None  # [..., R or 1, 1] in fp32
    rows_per_scale: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.format.per_byte

    def decode(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Return the weights, or some of their rows. The kernels are tested against this."""
        format = self.format
        weights = levels_of(self.codes[..., rows, :], format)
        if self.zeros is not None:
            weights -= self._for_each_weight(self.zeros.float(), rows)
        weights *= self._for_each_weight(scale_values(self.scales, format), rows)
        if self.factor is not None:
            weights *= self.factor.expand(*self.shape[:-1], 1)[..., rows, :]
        if format.divisor != 1:
            weights *= 1 / format.divisor
        return weights.to(dtype)

    def pack(self, into: Tensor | None = None) -> Tensor:
        """Return the held form, for which bytes are only copied. It may go `into` given rows."""
        layout = Encoding(self.format, self.shape[-1]).layout
        if into is None:
            into = self.codes.new_zeros(*self.shape[:-1], layout.size, dtype=self.format.dtype)
        parts = {0: self.codes, layout.scales: self._for_each_row(_bytes_of(self.scales))}
        if self.zeros is not None:
            parts[layout.zeros] = self._for_each_row(_bytes_of(self.zeros))
        if self.factor is not None:
            parts[layout.factor] = _bytes_of(self.factor)
        for start, part in parts.items():
            into.view(torch.uint8)[..., start : start + part.shape[-1]] = part
        return into

    def _for_each_row(self, shared: Tensor) -> Tensor:
        if self.rows_per_scale == 1:
            return shared
        return shared.repeat_interleave(self.rows_per_scale, -2)[..., : self.shape[-2], :]

    def _for_each_weight(self, shared: Tensor, rows: slice) -> Tensor:
        """Return what broadcasts to those rows' weights, from a value for each group."""
        by_row = self._for_each_row(shared)[..., rows, :]
        if not self.format.group:
            return by_row
        return by_row.repeat_interleave(self.format.group, -1)[..., : self.shape[-1]]


def levels_of(codes: Tensor, format: Format) -> Tensor:
    """Return the levels that bytes of codes select, in fp32."""
    if format.codes in BYTE_CODES:
        return codes.view(BYTE_CODES[format.codes]).float()
    levels = torch.tensor(LEVELS[format.codes], dtype=torch.float32, device=codes.device)
    high_then_low = torch.cartesian_prod(levels, levels)  # for each value of a byte
    pairs = high_then_low if format.is_high_first else high_then_low.flip(1)
    return embedding(codes.int(), pairs).flatten(-2)


def scale_values(scales: Tensor, format: Format) -> Tensor:
    """Return stored scales in fp32."""
    return scales.view(torch.float8_e8m0fnu).float() if format.scales == "e8m0" else scales.float()


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8).view(*tensor.shape[:-1], -1)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

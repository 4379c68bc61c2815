"""Number formats of 4 and 8 bits, as data that every back end reads.

A weight is `(level - zero) * (scale / global_scale) / divisor`, computed in fp32. Its code selects
the level, and a group of neighbours in a row shares the scale and the zero point.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

# The kernels number the kinds of code and of scale in these orders.
CODES = "int4", "e2m1", "nf4", "int8", "e4m3", "e5m2", "uint8"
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
BYTE_CODES = {
    "int8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "uint8": torch.uint8,  # its level is `UINT8_OFFSET` less
}
UINT8_OFFSET = 128
ROUNDINGS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_GLOBAL_SCALE_BYTES = 4


@dataclass(frozen=True)
class Format:
    """Says what a matrix's codes and scales mean.

    Attributes:
        codes: one of `CODES`.
        scales: one of `SCALES`.
        group: the columns that share a scale, or 0 for a whole row. The last may be cut short.
        has_zeros: each scale has a zero point, in int8.
        has_global_scale: the scales are divided by an fp32 number, one for a row or for a matrix.
        is_high_first: of the two 4-bit codes in a byte, the high one comes first.
        divisor: a constant by which all weights are divided.
        rounding: one of `ROUNDINGS`, to which its publisher's decoder rounds the weights. They are
            then rounded to the matmul's dtype.
        alignment: in bytes, of the rows of the held form, and of what follows their codes.
    """

    codes: str
    scales: str
    group: int
    has_zeros: bool = False
    has_global_scale: bool = False
    is_high_first: bool = False
    divisor: float = 1.0
    rounding: str = "fp32"
    alignment: int = 16

    def __post_init__(self) -> None:
        for field, kinds in ("codes", CODES), ("scales", SCALES), ("rounding", ROUNDINGS):
            if (kind := getattr(self, field)) not in kinds:
                raise ValueError(f"{field} must be one of {', '.join(kinds)}, not {kind!r}")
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
NVFP4 = Format("e2m1", "e4m3", 16, has_global_scale=True, rounding="bf16")


class RowLayout(NamedTuple):
    """Where the parts of a held row begin, in bytes. The codes come first."""

    global_scale: int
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
        global_scale = _rounded_up(self.width // format.per_byte, format.alignment)
        scales = global_scale + _GLOBAL_SCALE_BYTES * format.has_global_scale
        zeros = scales + groups * SCALES[format.scales].itemsize
        size = _rounded_up(zeros + groups * format.has_zeros, format.alignment)
        return RowLayout(global_scale, scales, zeros, size)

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
            global_scale=part(layout.global_scale, 1, torch.float32)
            if format.has_global_scale
            else None,
        )

    def numbers(self) -> list[float]:
        """Return it as numbers, for a `torch.library` op, which takes no records."""
        format = self.format
        fields = (
            CODES.index(format.codes),
            list(SCALES).index(format.scales),
            format.group,
            format.has_zeros,
            format.has_global_scale,
            format.is_high_first,
            format.divisor,
            list(ROUNDINGS).index(format.rounding),
            format.alignment,
            self.width,
            self.is_flipped,
        )
        return [float(number) for number in fields]

    @classmethod
    def of(cls, numbers: Sequence[float]) -> "Encoding":
        """Return the encoding that gave those `numbers`."""
        fields = iter(numbers)
        format = Format(
            codes=CODES[int(next(fields))],
            scales=list(SCALES)[int(next(fields))],
            group=int(next(fields)),
            has_zeros=bool(next(fields)),
            has_global_scale=bool(next(fields)),
            is_high_first=bool(next(fields)),
            divisor=next(fields),
            rounding=list(ROUNDINGS)[int(next(fields))],
            alignment=int(next(fields)),
        )
        return cls(format, width=int(next(fields)), is_flipped=bool(next(fields)))


class Encoded(NamedTuple):
    """A matrix [..., R, W] as separate parts, which may be views of a file.

    The last dimension of each part is contiguous. G is the number of groups in a row.
    """

    format: Format
    codes: Tensor  # [..., R, W / per_byte] in uint8
    scales: Tensor  # [..., R / rows_per_scale rounded up, G] in the format's dtype for them
    zeros: Tensor | None = None  # in int8, shaped as the scales
    global_scale: Tensor | None = None  # [..., 1, 1] in fp32, or one for each row of scales
    rows_per_scale: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.format.per_byte

    def steps(self) -> Tensor:
        """Return what the levels are multiplied by, in fp32 and shaped as the scales."""
        is_exponent = self.format.scales == "e8m0"
        scales = (self.scales.view(torch.float8_e8m0fnu) if is_exponent else self.scales).float()
        return scales if self.global_scale is None else scales / self.global_scale

    def decode(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Return the weights, or some of their rows. The kernels are tested against this."""
        format = self.format
        part = self.of_rows(rows)
        weights = levels_of(part.codes, format)
        if part.zeros is not None:
            weights -= part._for_each_weight(part.zeros)
        weights *= part._for_each_weight(part.steps())
        if format.divisor != 1:
            weights *= 1 / format.divisor
        return weights.to(ROUNDINGS[format.rounding]).to(dtype)

    def of_rows(self, rows: slice) -> "Encoded":
        """Return some of its rows, each with scales of its own."""
        global_scale = self.global_scale
        return Encoded(
            self.format,
            self.codes[..., rows, :],
            self._for_each_row(self.scales)[..., rows, :],
            None if self.zeros is None else self._for_each_row(self.zeros)[..., rows, :],
            global_scale
            if global_scale is None or global_scale.shape[-2] == 1
            else global_scale[..., rows, :],
        )

    def pack(self, into: Tensor | None = None) -> Tensor:
        """Return the held form, for which bytes are only copied. It may go `into` given rows."""
        layout = Encoding(self.format, self.shape[-1]).layout
        if into is None:
            into = self.codes.new_zeros(*self.shape[:-1], layout.size, dtype=self.format.dtype)
        parts = {0: self.codes, layout.scales: self._for_each_row(_bytes_of(self.scales))}
        if self.zeros is not None:
            parts[layout.zeros] = self._for_each_row(_bytes_of(self.zeros))
        if self.global_scale is not None:
            parts[layout.global_scale] = _bytes_of(self.global_scale)
        for start, part in parts.items():
            into.view(torch.uint8)[..., start : start + part.shape[-1]] = part
        return into

    def _for_each_row(self, shared: Tensor) -> Tensor:
        if self.rows_per_scale == 1:
            return shared
        return shared.repeat_interleave(self.rows_per_scale, -2)[..., : self.shape[-2], :]

    def _for_each_weight(self, by_group: Tensor) -> Tensor:
        if not self.format.group:
            return by_group
        return by_group.repeat_interleave(self.format.group, -1)[..., : self.shape[-1]]


def levels_of(codes: Tensor, format: Format) -> Tensor:
    """Return the levels that bytes of codes select, in fp32."""
    if format.codes == "uint8":
        return codes.float().sub_(UINT8_OFFSET)
    if format.codes in BYTE_CODES:
        return codes.view(BYTE_CODES[format.codes]).float()
    return embedding(codes.int(), level_pairs(format, codes.device)).flatten(-2)


@functools.cache
def level_pairs(format: Format, device: torch.device) -> Tensor:
    """Return [256, 2]: for each byte of 4-bit codes, its first level and its second."""
    pairs = list(itertools.product(LEVELS[format.codes], repeat=2))
    high_then_low = torch.tensor(pairs, dtype=torch.float32, device=device)
    return high_then_low if format.is_high_first else high_then_low.flip(1)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8).view(*tensor.shape[:-1], -1)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

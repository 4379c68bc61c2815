"""Describes a matrix, in any form, to the C++ kernels, which read it where it lies.

The records here have the layouts of those in matrices.h and variants.h.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from moe_train_kernels.formats import LEVELS, SCALES, Encoded, Format
from moe_train_kernels.matrices import Matrix, Piece, Quantized, Scattered, decoded, encoding_of
from moe_train_kernels.variants import SWIGLU, Variant

_NUMBERS = "nibble", "int8", "uint8", "e4m3", "e5m2", "e8m0", "fp16", "bf16", "fp32"
_PLAIN = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_ABSENT = 0, 0


class _Format(ctypes.Structure):
    _fields_ = (
        ("codes", ctypes.c_int64),
        ("scales", ctypes.c_int64),
        ("rounding", ctypes.c_int64),
        ("group", ctypes.c_int64),
        ("is_high_first", ctypes.c_int64),
        ("reciprocal", ctypes.c_float),
        ("levels", ctypes.c_float * 16),
        ("level_bytes", ctypes.c_uint8 * 64),
        ("byte_scales", ctypes.c_float * 256),
    )


class _Piece(NamedTuple):
    """Each part is the address of its first row, and the bytes from one row to the next."""

    rows: int
    rows_per_scale: int
    codes: tuple[int, int]
    scales: tuple[int, int] = _ABSENT
    zeros: tuple[int, int] = _ABSENT
    global_scales: tuple[int, int] = _ABSENT


class Matrices(ctypes.Structure):
    """A matrix, or a stack of them, as a kernel's argument."""

    _fields_ = (
        ("format", ctypes.POINTER(_Format)),
        ("pieces", ctypes.POINTER(ctypes.c_int64)),
        ("pieces_per_expert", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("is_transposed", ctypes.c_int64),
    )
    owner: Matrix  # of the memory that the pieces point at


class _Variant(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_float * len(SWIGLU.numbers())),)


_tables: WeakKeyDictionary[Scattered, ctypes.Array[ctypes.c_int64]] = WeakKeyDictionary()


def describe(matrix: Matrix, dtype: torch.dtype, is_transposed: bool = False) -> Matrices:
    """Return a weight [..., out, in], or if transposed [..., in, out], for products in `dtype`."""
    encoding = encoding_of(matrix)
    if encoding is None and _plain_dtype(matrix) not in _PLAIN:
        matrix = decoded(matrix, dtype)
    pieces_per_expert = 0
    if isinstance(matrix, Scattered):
        pieces = _table_of(matrix)
        pieces_per_expert = len(matrix.pieces[0])
    elif isinstance(matrix, Quantized):
        matrix = matrix._replace(rows=matrix.rows.contiguous())
        pieces = _table([_held_piece(matrix)])
    else:
        matrix = matrix.contiguous()
        pieces = _table([_piece(matrix.flatten(0, -2))])
    format = _encoded_format(encoding.format) if encoding else _plain_format(_plain_dtype(matrix))
    is_flipped = not isinstance(matrix, Tensor) and matrix.is_flipped
    described = Matrices(
        format=ctypes.pointer(format),
        pieces=pieces,
        pieces_per_expert=pieces_per_expert,
        rows=matrix.shape[-1 if is_flipped else -2],
        is_transposed=is_transposed != is_flipped,
    )
    described.owner = matrix
    return described


@functools.cache
def describe_variant(variant: Variant) -> ctypes.Structure:
    """Return a variant as a kernel's argument."""
    return _Variant(tuple(variant.numbers()))


def _plain_dtype(matrix: Matrix) -> torch.dtype:
    tensor = matrix.pieces[0][0] if isinstance(matrix, Scattered) else matrix
    assert isinstance(tensor, Tensor)
    return tensor.dtype


@functools.cache
def _plain_format(dtype: torch.dtype) -> _Format:
    return _Format(codes=_NUMBERS.index(_PLAIN[dtype]))


@functools.cache
def _encoded_format(format: Format) -> _Format:
    """Return a record that is never freed, since columns.cpp knows a format by its address."""
    described = _Format(
        codes=_NUMBERS.index("nibble" if format.codes in LEVELS else format.codes),
        scales=_NUMBERS.index(format.scales),
        rounding=_NUMBERS.index(format.rounding),
        group=format.group,
        is_high_first=format.is_high_first,
        reciprocal=1 / format.divisor,
    )
    if format.codes in LEVELS:
        described.levels[:] = LEVELS[format.codes]
        level_bytes = bytes(described.levels)
        described.level_bytes[:] = b"".join(level_bytes[place::4] for place in range(4))
    if SCALES[format.scales].itemsize == 1:
        every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
        every_scale = Encoded(format, every_byte, every_byte.view(SCALES[format.scales]))
        described.byte_scales[:] = every_scale.steps().tolist()
    return described


def _table_of(matrix: Scattered) -> ctypes.Array[ctypes.c_int64]:
    """Return its pieces' addresses, which are collected only once."""
    if matrix not in _tables:
        if len({tuple(map(_kind, pieces)) for pieces in matrix.pieces}) > 1:
            raise ValueError("all experts' pieces must have the same shapes and formats")
        if len({(kind, shape[1]) for kind, shape in map(_kind, matrix.pieces[0])}) > 1:
            raise ValueError("an expert's pieces must have one width, and one format or dtype")
        _tables[matrix] = _table([_piece(piece) for pieces in matrix.pieces for piece in pieces])
    return _tables[matrix]


def _kind(piece: Piece) -> tuple[Format | torch.dtype, tuple[int, ...]]:
    return piece.dtype if isinstance(piece, Tensor) else piece.format, tuple(piece.shape)


def _table(pieces: Sequence[_Piece]) -> ctypes.Array[ctypes.c_int64]:
    numbers = []
    for rows, rows_per_scale, *parts in pieces:
        numbers += [rows, rows_per_scale, *(number for part in parts for number in part)]
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _held_piece(matrix: Quantized) -> _Piece:
    """Return all the rows of a contiguous held form, as one piece."""
    format = matrix.encoding.format
    layout = matrix.encoding.layout
    if matrix.rows.shape[-1] * matrix.rows.itemsize != layout.size:
        shape = list(matrix.rows.shape)
        raise ValueError(f"the rows of {matrix.encoding} have {layout.size} bytes; got {shape}")

    def part(offset: int) -> tuple[int, int]:
        return matrix.rows.data_ptr() + offset, layout.size

    return _Piece(
        rows=matrix.rows.shape[:-1].numel(),
        rows_per_scale=1,
        codes=part(0),
        scales=part(layout.scales),
        zeros=part(layout.zeros) if format.has_zeros else _ABSENT,
        global_scales=part(layout.global_scale) if format.has_global_scale else _ABSENT,
    )


def _piece(piece: Piece) -> _Piece:
    rows, width = piece.shape
    if isinstance(piece, Tensor):
        return _Piece(rows, 1, _part(piece, rows, width, piece.dtype))
    format = piece.format
    scale_rows = -(-rows // piece.rows_per_scale)
    groups = format.groups(width)
    return _Piece(
        rows,
        piece.rows_per_scale,
        codes=_part(piece.codes, rows, width // format.per_byte, torch.uint8),
        scales=_part(piece.scales, scale_rows, groups, SCALES[format.scales]),
        zeros=_part(piece.zeros, scale_rows, groups, torch.int8),
        global_scales=_part(piece.global_scale, scale_rows, 1, torch.float32),
    )


def _part(tensor: Tensor | None, rows: int, width: int, dtype: torch.dtype) -> tuple[int, int]:
    """Return where a part's rows lie. One row may stand for all."""
    if tensor is None:
        return _ABSENT
    fits = tensor.shape in ((rows, width), (1, width)) and (tensor.stride(1) == 1 or width == 1)
    if not (fits and tensor.dtype == dtype and tensor.is_cpu):
        raise ValueError(
            f"expected contiguous rows [{rows}, {width}] of {dtype} on the CPU; got "
            f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}, "
            f"with strides {tensor.stride()}"
        )
    return tensor.data_ptr(), tensor.stride(0) * tensor.itemsize if len(tensor) > 1 else 0

"""The forms in which an op takes a frozen matrix, or a stack of them, besides a plain tensor.

Each has the `shape` of the model's weight that it stands for, however its bytes lie.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train_kernels.formats import Encoded, Encoding

Piece = Tensor | Encoded  # a matrix [R, W] whose rows are each contiguous


class Quantized(NamedTuple):
    """A weight in the held form: one integer tensor, on any device."""

    rows: Tensor
    encoding: Encoding

    @property
    def shape(self) -> tuple[int, ...]:
        return self.encoding.full_shape(self.rows.shape)

    @property
    def is_flipped(self) -> bool:
        return self.encoding.is_flipped

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def decode(self, dtype: torch.dtype, expert: int | slice = slice(None)) -> Tensor:
        """Return the weight, or some experts' part of a stack."""
        weights = self.encoding.unpack(self.rows[expert]).decode(dtype)
        return weights.mT if self.is_flipped else weights


@dataclass(frozen=True, eq=False)
class Scattered:
    """A weight whose pieces lie apart in host memory, as they do in a model's mapped files.

    Attributes:
        pieces: for each expert, the matrices whose rows together are its own, such as a gate and an
            up projection. All have one format or dtype, and all experts' have the same shapes.
        is_flipped: those rows are the columns of the weight that the model has.
        is_stack: if not, it is one matrix, and `pieces` has one entry.
    """

    pieces: Sequence[tuple[Piece, ...]]
    is_flipped: bool = False
    is_stack: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        height = sum(piece.shape[0] for piece in self.pieces[0])
        width = self.pieces[0][0].shape[1]
        matrix = (width, height) if self.is_flipped else (height, width)
        return (len(self.pieces), *matrix) if self.is_stack else matrix

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def encoding(self) -> Encoding | None:
        """That of its held form, or None if its pieces are plain tensors."""
        piece = self.pieces[0][0]
        if isinstance(piece, Tensor):
            return None
        return Encoding(piece.format, piece.shape[1], self.is_flipped)

    def of_experts(self, experts: slice) -> "Scattered":
        return Scattered(self.pieces[experts], self.is_flipped)

    def decode(self, dtype: torch.dtype, expert: int | slice = slice(None)) -> Tensor:
        """Return the weight, or some experts' part of a stack."""
        if isinstance(expert, slice) and self.is_stack:
            numbers = range(len(self.pieces))[expert]
            return torch.stack([self.decode(dtype, number) for number in numbers])
        pieces = self.pieces[expert if isinstance(expert, int) else 0]
        parts = [x.to(dtype) if isinstance(x, Tensor) else x.decode(dtype) for x in pieces]
        weights = torch.cat(parts) if len(parts) > 1 else parts[0]
        return weights.mT if self.is_flipped else weights


Matrix = Tensor | Quantized | Scattered  # what a back end reads


class Lent(ABC):
    """A weight that lives elsewhere, and is at hand only while an op multiplies by it.

    Attributes:
        shape: of the model's weight.
        device: that it is lent on.
    """

    shape: tuple[int, ...]
    device: torch.device

    @abstractmethod
    def borrow(self, busy: Tensor | None, slots: int = 0) -> AbstractContextManager[Matrix]:
        """Return a context within which the weight may be read, on the current stream.

        The expert op borrows its first matrix and then its second, and holds both for one pass.

        Args:
            busy: for a stack, [E] booleans on the device. The other experts' bytes may be anything.
            slots: at least as many as are busy. Unlike `busy`, the host has it without waiting.
        """


Weight = Matrix | Lent  # what an op takes


def borrowed(
    weight: Weight, busy: Tensor | None = None, slots: int = 0
) -> AbstractContextManager[Matrix]:
    """Return a context within which any weight may be read."""
    if isinstance(weight, Lent):
        return weight.borrow(busy, slots)
    return nullcontext(weight)


def decoded(matrix: Matrix, dtype: torch.dtype, expert: int | slice = slice(None)) -> Tensor:
    """Return any matrix, or some experts' part of a stack, as a floating-point tensor."""
    return matrix[expert].to(dtype) if isinstance(matrix, Tensor) else matrix.decode(dtype, expert)


def encoding_of(matrix: Matrix) -> Encoding | None:
    """Return how a matrix is encoded, or None if it has plain floating-point numbers."""
    return None if isinstance(matrix, Tensor) else matrix.encoding

"""A frozen weight in host memory: one tensor in the held form, or pieces of mapped files."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moe_train.mapped_files import FileRange, file_ranges
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Matrix, Piece, Quantized, Scattered

_ALIGNMENT = 512  # bytes, as of any tensor that CUDA's allocator gives


class HeldForm(NamedTuple):
    """The tensor that a device would hold for a weight, or for this rank's experts of a stack."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    encoding: Encoding | None

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the model's weight that it stands for."""
        return self.encoding.full_shape(self.shape) if self.encoding else self.shape

    def view_of(self, memory: Tensor) -> Tensor:
        """Return the first bytes of some memory as a tensor of this form."""
        return memory[: self.nbytes].view(self.dtype).view(self.shape)

    def matrix_of(self, rows: Tensor) -> Matrix:
        """Return a tensor of this form as an op takes it."""
        return Quantized(rows, self.encoding) if self.encoding else rows

    def is_met_by(self, view: Tensor | Scattered) -> bool:
        """Return whether views of files have these very values, and need no conversion."""
        if isinstance(view, Tensor):
            return (view.shape, view.dtype) == (self.shape, self.dtype) and view.is_contiguous()
        piece = view.pieces[0][0]
        is_cast = isinstance(piece, Tensor) and piece.dtype != self.dtype
        return (view.shape, view.encoding) == (self.weight_shape, self.encoding) and not is_cast


class Arena:
    """Tensors that lie one after another in a single piece of memory."""

    def __init__(self, forms: Mapping[str, HeldForm]) -> None:
        self.forms = forms
        self.starts: dict[str, int] = {}
        self.size = 0
        for name, form in forms.items():
            self.starts[name] = self.size
            self.size += form.nbytes + -form.nbytes % _ALIGNMENT

    def views_of(self, memory: Tensor) -> dict[str, Tensor]:
        """Return the tensors as views of `size` bytes."""
        forms = self.forms.items()
        return {name: form.view_of(memory[self.starts[name] :]) for name, form in forms}


class HostWeight(NamedTuple):
    form: HeldForm
    values: Tensor | Scattered

    @property
    def matrix(self) -> Matrix:
        """The weight as an op on a CPU takes it."""
        return self.form.matrix_of(self.values) if isinstance(self.values, Tensor) else self.values

    def tensors(self, expert: int | None = None) -> Iterator[Tensor]:
        """Yield the tensors that have its bytes, or those of one expert of a stack."""
        if isinstance(self.values, Tensor):
            yield self.values if expert is None else self.values[expert]
            return
        for pieces in self.values.pieces if expert is None else [self.values.pieces[expert]]:
            for piece in pieces:
                yield from _tensors_of(piece)

    def pack(self, expert: int, into: Tensor) -> None:
        """Write one expert of a stack in the held form."""
        if isinstance(self.values, Tensor):
            into.copy_(self.values[expert])
            return
        pieces = self.values.pieces[expert]
        if self.values.is_flipped and not self.form.encoding:  # a plain one is held upright
            into = into.mT
        for piece, rows in zip(pieces, into.split([x.shape[0] for x in pieces]), strict=True):
            if isinstance(piece, Tensor):
                rows.copy_(piece)
            else:
                piece.pack(rows)


def ranges_of(weights: Iterable[HostWeight], expert: int | None = None) -> list[FileRange]:
    """Return the pages of mapped files behind some weights, or behind one expert of stacks."""
    return file_ranges(tensor for weight in weights for tensor in weight.tensors(expert))


def _tensors_of(piece: Piece) -> list[Tensor]:
    if isinstance(piece, Tensor):
        return [piece]
    return [part for part in piece if isinstance(part, Tensor)]

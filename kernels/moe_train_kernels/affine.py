"""One matrix of an op for a few tokens, or one stack of them, with all that is added to it."""

from typing import NamedTuple

from torch import Tensor

from moe_train_kernels.matrices import Matrix


class Affine(NamedTuple):
    """Maps x to `W x + lora_scale * B A x + bias`. Each tensor may have any floating-point dtype.

    Attributes:
        matrix: W [..., out, in], or [..., in, out] if it is transposed.
        lora: A [..., r, in] and B [..., out, r].
    """

    matrix: Matrix
    bias: Tensor | None = None
    lora: tuple[Tensor, Tensor] | None = None
    lora_scale: float = 1.0
    is_transposed: bool = False

    @property
    def inputs(self) -> int:
        return self.matrix.shape[-2 if self.is_transposed else -1]

    @property
    def outputs(self) -> int:
        return self.matrix.shape[-1 if self.is_transposed else -2]

    @property
    def rank(self) -> int:
        return self.lora[1].shape[-1] if self.lora else 0

    def as_stored(self) -> "Affine":
        """Return the same map, without the view if its matrix is a transposed view of another."""
        matrix = self.matrix
        if isinstance(matrix, Tensor) and not matrix.is_contiguous() and matrix.mT.is_contiguous():
            return self._replace(matrix=matrix.mT, is_transposed=not self.is_transposed)
        return self

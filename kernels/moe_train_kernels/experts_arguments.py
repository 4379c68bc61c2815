"""Checks the expert op's arguments, and fills in those that were left out."""

import torch
from torch import Tensor

from moe_train_kernels.matrices import Weight
from moe_train_kernels.variants import Variant

Shape = tuple[int, ...]


def upright_shape(matrix: Weight, variant: Variant) -> Shape:
    """[E, out, in], however it is stored."""
    shape = tuple(matrix.shape)
    return (*shape[:1], *shape[:0:-1]) if variant.transposed else shape


def check_shapes(
    hidden: Tensor, indices: Tensor, weights: Tensor, first: Shape, second: Shape, variant: Variant
) -> None:
    if len(second) == 3 and indices.ndim == 2:
        experts, width, inner = second
        if (
            hidden.shape == (len(indices), width)
            and weights.shape == indices.shape
            and first == (experts, (1 + variant.gated) * inner, width)
        ):
            return
    given = [list(shape) for shape in (hidden.shape, indices.shape, weights.shape, first, second)]
    raise ValueError(
        f"expected shapes [T, d], [T, K], [T, K], [E, {'2n' if variant.gated else 'n'}, d], "
        f"[E, d, n]; got {given}{' after transposing' if variant.transposed else ''}"
    )


def checked_factors(
    lora: tuple[Tensor, Tensor] | None, shape: Shape, device: torch.device
) -> tuple[Tensor, Tensor]:
    experts, rows, columns = shape
    if lora is None:
        none = torch.empty(experts, 0, columns, device=device)
        return none, none.new_empty(experts, rows, 0)
    (a, b), rank = lora, lora[1].shape[-1]
    fits = (a.shape, b.shape) == ((experts, rank, columns), (experts, rows, rank))
    if not fits or not a.device == b.device == device:
        raise ValueError(
            f"the adapter of a stack {list(shape)} must be on its device, with the shapes "
            f"[{experts}, r, {columns}] and [{experts}, {rows}, r]; got {list(a.shape)} and "
            f"{list(b.shape)}"
        )
    return lora


def checked_biases(
    biases: tuple[Tensor, Tensor] | None,
    variant: Variant,
    shapes: list[Shape],
    trained: Tensor | None,
    device: torch.device,
) -> list[Tensor]:
    given, wanted = [tuple(x.shape) for x in biases or ()], shapes if variant.biased else []
    if given != wanted:
        raise ValueError(f"with biased={variant.biased}, expected biases {wanted}; got {given}")
    if biases is None:
        return [torch.empty(shapes[0][0], 0, device=device)] * 2
    return [x if trained is None else x.where(trained[:, None], x.detach()) for x in biases]

"""Gradient norms by component and by expert, from whatever parts a rank holds."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from moe_train.models.components import COMPONENTS, Anatomy
from moe_train.records import Shard
from moe_train_kernels.norms import square_sums


def squared_norms(
    gradients: Iterable[Shard], anatomy: Anatomy, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Sums of squares by block and component [B + 1, C] and by expert [M, E], to add over ranks.

    The last row is for what lies outside the blocks.
    """
    rows = max(anatomy.blocks.values(), default=-1) + 2
    components = torch.zeros(rows, len(COMPONENTS), dtype=torch.float64, device=device)
    experts = components.new_zeros(len(anatomy.layers), anatomy.experts)
    for name, shape, start, values in gradients:
        if name in anatomy.stacks:
            size = math.prod(shape[1:])
            squares = _squares_by_run(values, -start % size, size).to(device)
            first = start // size
            experts[anatomy.stacks[name], first : first + len(squares)] += squares
        else:
            squares = square_sums(values[None]).to(device)
        column = COMPONENTS.index(anatomy.components[name])
        components[anatomy.blocks.get(name, -1), column] += squares.sum()
    return components, experts


def with_total(norms: Mapping[str, float]) -> dict[str, float]:
    return {"total": math.hypot(*norms.values()), **norms}


def _squares_by_run(values: Tensor, head: int, size: int) -> Tensor:
    """For the first `head` values, each following run of `size`, and the rest."""
    head = min(head, len(values))
    body = (len(values) - head) // size * size
    first, middle, last = values.split([head, body, len(values) - head - body])
    runs = [first[None], middle.view(-1, size), last[None]]
    return torch.cat([square_sums(run) for run in runs if run.numel()] or [square_sums(runs[1])])

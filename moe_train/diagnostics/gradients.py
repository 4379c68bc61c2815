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
    cells, slots = rows * len(COMPONENTS), len(anatomy.layers) * anatomy.experts
    # Where each run's sum is added: to its cell, and to its expert's slot or to a spare one.
    runs: list[Tensor] = []
    places: list[tuple[int, int]] = []
    for name, shape, start, values in gradients:
        cell = anatomy.blocks.get(name, rows - 1) * len(COMPONENTS)
        cell += COMPONENTS.index(anatomy.components[name])
        if name in anatomy.stacks:
            size = math.prod(shape[1:])
            own = _runs_of(values, -start % size, size)
            first = cells + anatomy.stacks[name] * anatomy.experts + start // size
            places += [(cell, first + number) for number in range(sum(map(len, own)))]
            runs += own
        elif len(values):
            places.append((cell, cells + slots))
            runs.append(values[None])
    totals = torch.zeros(cells + slots + 1, dtype=torch.float64, device=device)
    if runs:
        moved = (x.to(device, non_blocking=True) for x in (torch.tensor(places), square_sums(runs)))
        indices, squares = moved
        totals.index_add_(0, indices.flatten(), squares.repeat_interleave(2))
    by_expert = totals[cells:-1].view(len(anatomy.layers), anatomy.experts)
    return totals[:cells].view(rows, -1), by_expert


def with_total(norms: Mapping[str, float]) -> dict[str, float]:
    return {"total": math.hypot(*norms.values()), **norms}


def _runs_of(values: Tensor, head: int, size: int) -> list[Tensor]:
    """As rows: the first `head` values, each following run of `size`, and the rest."""
    head = min(head, len(values))
    body = (len(values) - head) // size * size
    first, middle, last = values.split([head, body, len(values) - head - body])
    return [run for run in (first[None], middle.view(-1, size), last[None]) if run.numel()]

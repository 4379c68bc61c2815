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
    by_expert = anatomy.stacks | anatomy.adapters | anatomy.selected
    for name, shape, start, values in gradients:
        cell = anatomy.blocks.get(name, rows - 1) * len(COMPONENTS)
        cell += COMPONENTS.index(anatomy.components[name])
        if (layer := by_expert.get(name)) is not None:
            routed, first = anatomy.layers[layer], cells + layer * anatomy.experts
            apart = routed.stack.selected_experts if name in anatomy.selected else None
            experts = apart.among if apart else range(routed.config.experts)
            size = _run_length(name, shape, len(experts))
            own = _by_expert(values, start, size, len(experts))
            # The rows go round the experts, from the one that has the first element.
            numbers = range(start // size, start // size + sum(map(len, own)))
            places += [(cell, first + experts[number % len(experts)]) for number in numbers]
            runs += own
        elif len(values):
            places.append((cell, cells + slots))
            runs.append(values[None])
    totals = torch.zeros(cells + slots + 1, dtype=torch.float64, device=device)
    if runs:
        moved = (x.to(device, non_blocking=True) for x in (torch.tensor(places), square_sums(runs)))
        indices, squares = moved
        totals.index_add_(0, indices.flatten(), squares.repeat_interleave(2))
    return totals[:cells].view(rows, -1), totals[cells:-1].view(
        len(anatomy.layers), anatomy.experts
    )


def with_total(norms: Mapping[str, float]) -> dict[str, float]:
    return {"total": math.hypot(*norms.values()), **norms}


def _run_length(name: str, shape: tuple[int, ...], experts: int) -> int:
    """Element i of a stack or its adapter belongs to expert `i // length % experts`.

    All have the experts outermost, but for peft's `lora_B`, [out, r * E], which has them innermost.
    """
    return 1 if ".lora_B." in name and len(shape) == 2 else math.prod(shape) // experts


def _by_expert(values: Tensor, start: int, size: int, experts: int) -> list[Tensor]:
    """Matrices whose rows each belong to one expert, and the next row to the next expert."""
    if size > 1:
        return _runs_of(values, -start % size, size)
    return [rounds.T for rounds in _runs_of(values, 0, experts)]


def _runs_of(values: Tensor, head: int, size: int) -> list[Tensor]:
    """As rows: the first `head` values, each following run of `size`, and the rest."""
    head = min(head, len(values))
    body = (len(values) - head) // size * size
    first, middle, last = values.split([head, body, len(values) - head - body])
    return [run for run in (first[None], middle.view(-1, size), last[None]) if run.numel()]

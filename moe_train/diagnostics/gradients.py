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
    """Return sums of squares by block and component [B + 1, C], and by expert [M, E].

    They add up over ranks. The last row of the first is for what lies outside the blocks.
    """
    rows = max(anatomy.blocks.values(), default=-1) + 2
    cells = rows * len(COMPONENTS)
    slots = len(anatomy.layers) * anatomy.experts
    # Where each run's sum is added: to its cell, and to its expert's slot or to a spare one.
    runs: list[Tensor] = []
    places: list[tuple[int, int]] = []
    by_expert = anatomy.stacks | anatomy.adapters | anatomy.selected
    for name, shape, start, values in gradients:
        cell = anatomy.blocks.get(name, rows - 1) * len(COMPONENTS)
        cell += COMPONENTS.index(anatomy.components[name])
        if name in by_expert:
            layer = anatomy.layers[by_expert[name]]
            first_slot = cells + by_expert[name] * anatomy.experts
            selected = layer.stack.selected_experts if name in anatomy.selected else None
            experts = selected.among if selected else range(layer.config.experts)
            size = _run_length(name, shape, len(experts))
            matrices = _by_expert(values, start, size, len(experts))
            # The rows go round the experts, from the one that has the first element.
            numbers = range(start // size, start // size + sum(map(len, matrices)))
            places += [(cell, first_slot + experts[number % len(experts)]) for number in numbers]
            runs += matrices
        elif len(values):
            places.append((cell, cells + slots))
            runs.append(values[None])
    totals = torch.zeros(cells + slots + 1, dtype=torch.float64, device=device)
    if runs:
        indices = torch.tensor(places).to(device, non_blocking=True)
        squares = square_sums(runs).to(device, non_blocking=True)
        totals.index_add_(0, indices.flatten(), squares.repeat_interleave(2))
    by_component = totals[:cells].view(rows, -1)
    return by_component, totals[cells:-1].view(len(anatomy.layers), anatomy.experts)


def with_total(norms: Mapping[str, float]) -> dict[str, float]:
    return {"total": math.hypot(*norms.values()), **norms}


def _run_length(name: str, shape: tuple[int, ...], experts: int) -> int:
    """Return the length for which element i of a stack is expert `i // length % experts`'s.

    All have the experts outermost, but for peft's `lora_B`, [out, r * E], which has them innermost.
    """
    return 1 if ".lora_B." in name and len(shape) == 2 else math.prod(shape) // experts


def _by_expert(values: Tensor, start: int, size: int, experts: int) -> list[Tensor]:
    """Return matrices whose rows each belong to one expert, and the next row to the next one."""
    if size > 1:
        return _runs_of(values, -start % size, size)
    return [rounds.T for rounds in _runs_of(values, 0, experts)]


def _runs_of(values: Tensor, head: int, size: int) -> list[Tensor]:
    """Return as rows: the first `head` values, each following run of `size`, and the rest."""
    head = min(head, len(values))
    body = (len(values) - head) // size * size
    first, middle, last = values.split([head, body, len(values) - head - body])
    return [run for run in (first[None], middle.view(-1, size), last[None]) if run.numel()]

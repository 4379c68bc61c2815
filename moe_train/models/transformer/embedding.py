"""Inputs other than tokens, as weighted sums of an embedding's rows."""

import torch
from torch import Tensor, nn

from moe_train.extensions.events.schema import FIRST_LABEL, Column, Schema

NOISE_KNOTS = 11


def event_ids(schema: Schema, events: Tensor) -> Tensor:
    """[R, L] the first column's rows, which stand for the events wherever a token id is wanted."""
    return _rows_of(schema.columns[0], events[..., 0])


def embed_events(table: nn.Module, schema: Schema, events: Tensor) -> Tensor:
    """[R, L, inputs] -> [R, L, d], the sum over the columns.

    A category looks its code up. A real has a row for being empty, one for being present, and one
    that its value scales.
    """
    ids, factors = [], []
    for column, first, values in zip(schema.columns, schema.firsts, events.unbind(2), strict=False):
        ids.append(first + _rows_of(column, values))
        factors.append(torch.ones_like(values))
        if column.kind == "real":
            ids.append(torch.full_like(ids[-1], first + FIRST_LABEL))
            factors.append(values.where(~values.isnan(), 0))
    rows: Tensor = table(torch.stack(ids, 2))
    return (rows * torch.stack(factors, 2)[..., None].to(rows.dtype)).sum(2)


def _rows_of(column: Column, values: Tensor) -> Tensor:
    return values.long() if column.kind == "category" else (~values.isnan()).long()


def embed_level(table: nn.Module, level: Tensor | None) -> Tensor:
    """[R] from 0 to 1 -> [R, 1, d], on the line between the two nearest knots."""
    knots = torch.arange(NOISE_KNOTS, device=next(table.parameters()).device)
    place = knots[:1] if level is None else level * (NOISE_KNOTS - 1)
    rows = table(knots)
    nearness = (1 - (place[:, None] - knots).abs()).clamp_min(0).to(rows.dtype)
    summed: Tensor = (nearness[..., None] * rows).sum(1, keepdim=True)
    return summed

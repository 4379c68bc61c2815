"""Embeds an event as a weighted sum of an embedding's rows, with rows for each column."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from moe_train.extensions.events.schema import FIRST_LABEL, Column, Schema
from moe_train.models.transformer.embedding import Embedder


class EventEmbedder(Embedder):
    """The model takes `events`, [R, L, inputs]."""

    argument = "events"

    def __init__(self, config: PreTrainedConfig) -> None:
        self.schema = Schema.model_validate(config.events)

    def ids(self, events: Tensor) -> Tensor:
        """Return the first column's rows."""
        return _rows_of(self.schema.columns[0], events[..., 0])

    def embed(self, table: nn.Module, events: Tensor) -> Tensor:
        """Return the sum over the columns.

        A category looks its code up. A real has a row for being empty, one for being present, and
        one that its value scales.
        """
        ids: list[Tensor] = []
        factors: list[Tensor] = []
        columns = zip(self.schema.columns, self.schema.firsts, events.unbind(2), strict=False)
        for column, first, values in columns:
            ids.append(first + _rows_of(column, values))
            factors.append(torch.ones_like(values))
            if column.kind == "real":
                ids.append(torch.full_like(ids[-1], first + FIRST_LABEL))
                factors.append(values.where(~values.isnan(), 0))
        rows: Tensor = table(torch.stack(ids, 2))
        return (rows * torch.stack(factors, 2)[..., None].to(rows.dtype)).sum(2)


def _rows_of(column: Column, values: Tensor) -> Tensor:
    return values.long() if column.kind == "category" else (~values.isnan()).long()

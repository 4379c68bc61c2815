"""Runs the end of each sequence through a model of events."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.schema import Config
from moe_train.extensions.events.builder import prepare_events
from moe_train.extensions.events.schema import Schema
from moe_train.extensions.events.store import EventStore


@torch.no_grad()
def predictions(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    config: Config,
    size: int,
    embeddings: bool,
) -> Iterator[pa.Table]:
    """Yield a row for each sequence of `data.val`, in tables of `size` rows."""
    data = config.data
    [store] = prepare_events(data, tokenizer, training=False, inputs_only=True).val.values()
    store = cast(EventStore, store)
    schema = Schema.model_validate(model.config.events)
    names = store.names()
    for first in range(0, len(names), size):
        # One less than a window, whose last position never had a next event to learn from.
        windows = [
            torch.from_numpy(store.ending(n, data.seq_len - 1)[:, : schema.inputs])
            for n in range(first, min(first + size, len(names)))
        ]
        hidden = _hidden(model, config, windows, embeddings)
        columns: list[tuple[str, Any]] = []
        if data.events.sequence:
            columns.append((data.events.sequence, names[first : first + size]))
        if embeddings:
            dimensions = enumerate(hidden.float().cpu().numpy().T)
            columns += [(f"embedding_{number}", values) for number, values in dimensions]
        else:
            columns += _targets(schema, data.events.targets, model.lm_head(hidden).float().cpu())
        yield pa.table([values for _, values in columns], [name for name, _ in columns])


def _hidden(
    model: PreTrainedModel, config: Config, windows: list[Tensor], embeddings: bool
) -> Tensor:
    """Return [R, d] at each last event.

    A masked model gives its mean, or else a masked event after it.
    """
    device = model.device
    is_masked = config.objective.name == "masked"
    asking = is_masked and not embeddings
    windows = [torch.cat([window, torch.zeros_like(window[:asking])]) for window in windows]
    events = pad_sequence(windows, batch_first=True).to(device)
    lengths = torch.tensor([len(window) for window in windows], device=device)[:, None]
    places = torch.arange(events.shape[1], device=device)
    present = places < lengths
    last = places == lengths - 1
    masked = last if asking else None
    hidden: Tensor = model.model(
        events=events, attention_mask=present.long(), use_cache=False, masked=masked
    ).last_hidden_state
    if is_masked and embeddings:
        return (hidden * present[..., None]).sum(1) / lengths
    return hidden[last]


def _targets(schema: Schema, names: list[str], outputs: Tensor) -> Iterator[tuple[str, Any]]:
    for place in map(schema.place, names):
        column = schema.columns[place]
        values = outputs[:, schema.outputs(place)]
        if column.kind == "real":
            yield column.name, values[:, 0].numpy().astype(np.float64) * column.std + column.mean
        else:
            chances, codes = values.softmax(1).max(1)
            yield column.name, pa.array(column.spellings).take(codes.numpy())
            yield f"{column.name}_probability", chances.numpy()

"""The target columns of an event table: their weights, and the figures of a category."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe_train.config.events import EventsConfig
from moe_train.errors import UserError
from moe_train.extensions.events.schema import FIRST_LABEL, Column, Schema

_SHARES_LOGGED = 10


class Target(NamedTuple):
    column: Column
    place: int  # among the columns
    weight: float
    class_weights: Tensor | None


def targets_of(schema: Schema, settings: EventsConfig) -> list[Target]:
    targets = []
    for name in settings.targets:
        column = schema.columns[place := schema.place(name)]
        class_weights = _class_weights(column, settings)
        targets.append(Target(column, place, settings.weights.get(name, 1), class_weights))
    return targets


def _class_weights(column: Column, settings: EventsConfig) -> Tensor | None:
    key = f"data.events.class_weights.{column.name}"
    if (given := settings.class_weights.get(column.name)) is None:
        return None
    if column.kind == "real":
        raise UserError(f"{key} is for a category; see data.events.types")
    counts = torch.tensor(column.counts).float()
    if given == "balanced":
        return (counts.sum() / (counts > 0).sum() / counts).where(counts > 0, 1)
    weights = torch.ones_like(counts)
    for label, weight in given.items():
        weights[code_of(column, label, key)] = weight
    return weights


def code_of(column: Column, label: str, key: str) -> int:
    """Return a label's code. `key` is the setting that named the label."""
    label = label.lower() if label.lower() in ("true", "false") else label
    if label not in column.labels:
        known = ", ".join(column.labels[:10]) or "none, since it is a real"
        raise UserError(
            f"{key} has {label!r}, which no training event has in {column.name}; its commonest "
            f"values are {known}"
        )
    return FIRST_LABEL + column.labels.index(label)


def class_metrics(column: Column, predicted: Tensor, right: Tensor) -> dict[str, float]:
    """Return the metrics, from how often each code was predicted and how often that was right."""
    shares = (predicted / predicted.sum()).tolist()
    commonest = np.argsort(column.counts, kind="stable")[::-1][:_SHARES_LOGGED]
    return {
        f"val/accuracy_{column.name}": (right / predicted.sum()).item(),
        f"val/classes_{column.name}": int((predicted > 0).sum()),
        **{
            f"val/predicted_{column.name}/{column.spellings[code] or '(empty)'}": shares[code]
            for code in commonest
            if column.counts[code]
        },
    }


def spelt(column: Column, value: float) -> str:
    """Spell a value. A category is quoted, and a real is not."""
    if column.kind == "category":
        return f"{column.name}={column.spellings[int(value)]!r}"
    return f"{column.name}={'' if math.isnan(value) else f'{value * column.std + column.mean:.6g}'}"

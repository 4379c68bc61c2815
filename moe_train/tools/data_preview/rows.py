"""Spells out a prepared row: what the model sees, and what it learns to predict."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.data.events.schema import Column
from moe_train.objectives.events.objective import Events
from moe_train.objectives.objective import Objective
from moe_train.records import IGNORE, Batch


class Span(NamedTuple):
    text: str
    trained: bool  # whether the model learns to write it


def spell_out(
    objective: Objective, batch: Batch, tokenizer: PreTrainedTokenizerBase
) -> list[list[Span]]:
    """For each document of the first row, or for each of its events."""
    if isinstance(objective, Events):
        return [list(_event(objective, batch, place)) for place in range(int(batch.valid.sum()))]
    valid, documents = batch.valid[0], []
    starts = (batch.position_ids[0, valid] == 0).nonzero()[1:, 0]
    masked = batch.features.get("masked", ~batch.valid)
    for ids, targets, hidden in zip(
        *(x[0, valid].tensor_split(starts) for x in (batch.input_ids, batch.targets, masked)),
        strict=True,
    ):
        tokens, marks = ids.where(~hidden, -1).tolist(), (targets != IGNORE).tolist()
        if not objective.config.objective.sees_all:  # with the last target, which is no input
            tokens, marks = [*tokens, int(targets[-1])], [False, *marks]
        pairs = (pair for pair in zip(tokens, marks, strict=True) if pair[0] != IGNORE)
        runs = groupby(pairs, key=lambda pair: (pair[1], pair[0] < 0))
        documents.append(
            [
                Span("<mask>" * len(own) if is_mask else tokenizer.decode(own), trained)
                for (trained, is_mask), run in runs
                if (own := [token for token, _ in run])
            ]
        )
    return documents


def _event(objective: Events, batch: Batch, place: int) -> Iterator[Span]:
    seen = zip(objective.schema.columns, batch.features["events"][0, place].tolist(), strict=False)
    is_masked = "masked" in batch.features and batch.features["masked"][0, place]
    yield Span("<mask>" if is_masked else " ".join(_cell(*pair) for pair in seen), False)
    wanted, weights = (batch.answers[key][0, place].tolist() for key in ("wanted", "weights"))
    cells = [
        _cell(target.column, value)
        for target, value, weight in zip(objective.targets, wanted, weights, strict=True)
        if weight
    ]
    if cells:
        yield from (Span(" -> ", False), Span(" ".join(cells), True))


def _cell(column: Column, value: float) -> str:
    """A category is quoted, and a real is not."""
    if column.kind == "category":
        return f"{column.name}={column.spellings[int(value)]!r}"
    return f"{column.name}={'' if math.isnan(value) else f'{value * column.std + column.mean:.6g}'}"

"""Spells out a prepared row: what the model sees, and what it learns to predict."""

from functools import partial
from itertools import groupby
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import Preview
from moe_train.records import IGNORE, Batch


class Span(NamedTuple):
    text: str
    trained: bool  # whether the model learns to write it


def spell_out(
    objective: Objective, batch: Batch, tokenizer: PreTrainedTokenizerBase
) -> list[list[Span]]:
    """For each document of the first row, or for each of its events."""
    if isinstance(objective, Preview):
        return [[Span(*piece) for piece in line] for line in objective.spell_out(batch)]
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    valid, documents = batch.valid[0], []
    starts = (batch.position_ids[0, valid] == 0).nonzero()[1:, 0]
    masked = batch.features.get("masked", ~batch.valid)
    split = (x[0, valid].tensor_split(starts) for x in (batch.input_ids, batch.targets, masked))
    for ids, targets, hidden in zip(*split, strict=True):
        tokens, marks = ids.where(~hidden, -1).tolist(), (targets != IGNORE).tolist()
        if not objective.config.objective.sees_all:  # with the last target, which is no input
            tokens, marks = [*tokens, int(targets[-1])], [False, *marks]
        pairs = (pair for pair in zip(tokens, marks, strict=True) if pair[0] != IGNORE)
        spans = []
        for (trained, is_mask), run in groupby(pairs, key=lambda pair: (pair[1], pair[0] < 0)):
            own = [token for token, _ in run]
            spans.append(Span("<mask>" * len(own) if is_mask else decode(own), trained))
        documents.append(spans)
    return documents

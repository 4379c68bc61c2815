"""Spells out a prepared row: what the model sees, and what it learns to predict."""

from itertools import groupby
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.objectives.objective import Objective
from moe_train.objectives.roles import Preview
from moe_train.records import IGNORE, Batch

_MASK = -1  # in place of a token that the model does not see


class Span(NamedTuple):
    text: str
    trained: bool  # whether the model learns to write it


def spell_out(
    objective: Objective, batch: Batch, tokenizer: PreTrainedTokenizerBase
) -> list[list[Span]]:
    """Return the spans of each document of the batch's first row, or of each of its events."""
    if isinstance(objective, Preview):
        return [[Span(*piece) for piece in line] for line in objective.spell_out(batch)]
    valid = batch.valid[0]
    starts = (batch.position_ids[0, valid] == 0).nonzero()[1:, 0]
    masked = batch.features.get("masked", ~batch.valid)
    fields = batch.input_ids, batch.targets, masked
    by_document = (field[0, valid].tensor_split(starts) for field in fields)
    documents = []
    for ids, targets, is_masked in zip(*by_document, strict=True):
        tokens = ids.where(~is_masked, _MASK).tolist()
        trained = (targets != IGNORE).tolist()
        if not objective.config.objective.sees_all:  # each target is the next token
            tokens = [*tokens, int(targets[-1])]
            trained = [False, *trained]
        documents.append(_spans(tokens, trained, tokenizer))
    return documents


def _spans(
    tokens: list[int], trained: list[bool], tokenizer: PreTrainedTokenizerBase
) -> list[Span]:
    """Join neighbouring tokens that are alike in being trained on, and in being masked."""
    marked = [(token, mark) for token, mark in zip(tokens, trained, strict=True) if token != IGNORE]
    spans = []
    for (is_trained, is_masked), group in groupby(marked, lambda pair: (pair[1], pair[0] == _MASK)):
        ids = [token for token, _ in group]
        if is_masked:
            spans.append(Span("<mask>" * len(ids), is_trained))
        else:
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            spans.append(Span(str(text), is_trained))
    return spans

"""Counts a corpus, and decodes rows."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from moe_train.config.job import Job
from moe_train.data.chat_store import ChatStore
from moe_train.data.corpus import prepare_corpus
from moe_train.data.sampler import Sampler
from moe_train.data.store import Piece, Store
from moe_train.records import IGNORE
from moe_train.training.origin import Origin
from moe_train.training.schedules import total_steps


class SourceStats(NamedTuple):
    part: str  # train or val
    name: str
    documents: int
    tokens: int
    median_length: int  # of a document, in tokens
    longest: int
    rows: int
    padding: float  # the share of the rows' places
    trained: float  # the share of the rows' tokens that have a target
    truncated: int  # conversations
    left_out: int


class Span(NamedTuple):
    text: str
    trained: bool  # whether the model learns to write it


class ShownRow(NamedTuple):
    source: str
    documents: list[list[Span]]
    padding: int


class DataReport(NamedTuple):
    sources: list[SourceStats]
    steps: int
    epochs: float
    step: int
    rows: list[ShownRow]


def describe(job: Job, origin: Origin, step: int) -> DataReport:
    config, length, size = job.config, job.config.data.seq_len, job.batching.rows
    corpus = prepare_corpus(config.data, origin.tokenizer(config))
    sampler = Sampler(corpus.train, config.data, job.batching, config.run.seed)
    parts = {"train": corpus.train, "val": corpus.val}
    sources = [_stats(part, *pair, length) for part, own in parts.items() for pair in own.items()]
    names, rows = {store: name for name, store in corpus.train.items()}, []
    for store, number in map(sampler.row, range((step - 1) * size, step * size)):
        pieces = [piece for piece in store.row(number, length) if len(piece.ids)]
        padding = length - sum(len(piece.ids) for piece in pieces)
        rows.append(ShownRow(names[store], [_spans(p, corpus.tokenizer) for p in pieces], padding))
    steps = total_steps(config, sampler.rows)
    return DataReport(sources, steps, steps * size / sampler.rows, step, rows)


def _stats(part: str, name: str, store: Store, seq_len: int) -> SourceStats:
    info, lengths, rows = store.info, np.diff(store.offsets), store.row_count(seq_len)
    used, labels, truncated, left_out = info.tokens, info.tokens, 0, 0
    if isinstance(store, ChatStore):
        packing = store.packing(seq_len)
        used, labels, truncated = int(packing.pieces[:, 1].sum()), packing.labels, packing.truncated
        left_out = packing.unlabelled + packing.too_late
    sizes = info.documents, info.tokens, int(np.median(lengths)), int(lengths.max()), rows
    return SourceStats(
        part, name, *sizes, 1 - used / (rows * seq_len), labels / used, truncated, left_out
    )


def _spans(piece: Piece, tokenizer: PreTrainedTokenizerBase) -> list[Span]:
    """With the last target, which is no input."""
    tokens = [*piece.ids.tolist(), int(piece.targets[-1])]
    marks = [False, *(piece.targets != IGNORE).tolist()]
    pairs = (pair for pair in zip(tokens, marks, strict=True) if pair[0] != IGNORE)
    return [
        Span(tokenizer.decode([token for token, _ in run]), trained)
        for trained, run in groupby(pairs, key=lambda pair: pair[1])
    ]

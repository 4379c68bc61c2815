"""Counts a corpus, and gathers a step's rows."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moe_train.data.chat.store import ChatStore
from moe_train.data.corpus import Corpus
from moe_train.data.packing import Row, pack
from moe_train.data.sampler import evenly_spaced
from moe_train.data.store import Store
from moe_train.loading.starting_point import longest_run_sequence
from moe_train.objectives.causal import Causal
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from moe_train.records import IGNORE, Batch
from moe_train.tools.data_preview.rows import Span, spell_out
from moe_train.training.batches import make_batch_source
from moe_train.training.data_fit import count_steps, fit_to_data, open_corpus
from moe_train.training.plan import plan_model
from moe_train.training.request import Request

_DOCUMENTS_AT_ONCE = 2**20
_SAMPLED_ROWS = 256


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
    forms: Mapping[str, str] = {}  # what each source's rows were taken for, and the unused fields
    are_prompts: bool = False  # whether the model learns its own completions, and not the rows


def describe(request: Request, step: int) -> DataReport:
    """Describe the data that a run of the request would have. It needs no room for the model."""
    plan = plan_model(request, fetch_weights=False)
    corpus = open_corpus(plan.config, plan.tokenizer(plan.config), plan.continued_checkpoint)
    limit = longest_run_sequence(plan.source, plan.config)
    workload = fit_to_data(plan.workload.copy(), corpus, limit, plan.continued_checkpoint)
    steps = count_steps(workload.config, corpus)
    batches = make_batch_source(workload, corpus.train)

    config = workload.config.at(step)
    objective = make_objective(config, plan.empty_model(config, corpus.tokenizer).model.config)
    stats = [
        _stats(part, name, store, objective)
        for part, stores in {"train": corpus.train, "val": corpus.val}.items()
        for name, store in stores.items()
    ]
    with objective.at(step, steps):
        rows = [_shown(row, corpus, objective) for row in batches.sequences(step)]
    are_prompts = config.objective.samples_batches
    return DataReport(stats, steps, batches.epochs(steps), step, rows, corpus.forms, are_prompts)


def _prepared(rows: list[Row], objective: Objective) -> Batch:
    config = objective.config
    batch = objective.prepare(pack(rows, config.data.seq_len))
    if config.objective.samples_batches:  # no token of a prompt is learnt
        return batch._replace(targets=batch.targets.new_full(batch.targets.shape, IGNORE))
    return batch


def _shown(row: Row, corpus: Corpus, objective: Objective) -> ShownRow:
    store, _ = row
    source = next(name for name, candidate in corpus.train.items() if candidate is store)
    batch = _prepared([row], objective)
    documents = spell_out(objective, batch, corpus.tokenizer)
    return ShownRow(source, documents, padding=int((~batch.valid).sum()))


def _stats(part: str, name: str, store: Store, objective: Objective) -> SourceStats:
    seq_len = objective.config.data.seq_len
    rows = store.row_count(seq_len)
    packing = store.packing(seq_len) if isinstance(store, ChatStore) else None
    places = rows * seq_len
    if not isinstance(objective, Causal):  # it decides row by row, so these come from a sample
        sample = _prepared(evenly_spaced([store], seq_len, _SAMPLED_ROWS), objective)
        places = sample.valid.numel()
        tokens = int(sample.valid.sum())
        labels = int((sample.targets != IGNORE).sum())
    elif packing:
        tokens = int(packing.pieces[:, 1].sum())
        labels = packing.labels
    else:
        tokens = labels = store.info.tokens
    return SourceStats(
        part=part,
        name=name,
        documents=store.info.documents,
        tokens=store.info.tokens,
        median_length=_median_length(store),
        longest=_longest(store),
        rows=rows,
        padding=1 - tokens / places,
        trained=labels / tokens,
        truncated=packing.truncated if packing else 0,
        left_out=packing.unlabelled + packing.too_late if packing else 0,
    )


def _median_length(store: Store) -> int:
    """Return the median length of the store's documents, or of a sample if they are many."""
    starts = store.offsets[:-1]
    ends = store.offsets[1:]
    stride = math.ceil(len(starts) / _DOCUMENTS_AT_ONCE)
    return int(np.median(ends[::stride] - starts[::stride]))


def _longest(store: Store) -> int:
    offsets = store.offsets
    firsts = range(0, len(offsets) - 1, _DOCUMENTS_AT_ONCE)
    return max(int(np.diff(offsets[first:][: _DOCUMENTS_AT_ONCE + 1]).max()) for first in firsts)

"""Counts a corpus, and gathers a step's rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moe_train.config.workload import Workload
from moe_train.data.chat.store import ChatStore
from moe_train.data.packing import pack
from moe_train.data.sampler import evenly_spaced
from moe_train.data.store import Store
from moe_train.objectives.causal import Causal
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from moe_train.optim.schedules import total_steps
from moe_train.records import IGNORE
from moe_train.tools.data_preview.rows import Span, spell_out
from moe_train.training.batches import make_batch_source
from moe_train.training.data_fit import prepare_data, rows_in
from moe_train.training.setup.origin import Origin

_AT_ONCE = 2**20  # documents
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


def describe(workload: Workload, origin: Origin, step: int) -> DataReport:
    config = workload.config
    workload, corpus, _ = prepare_data(workload, origin, may_resume=True)
    batches = make_batch_source(workload, corpus.train)
    steps = total_steps(config, rows_in(corpus, config))
    config = config.at(step)
    backbone = origin.model(config, corpus.tokenizer).config
    parts, objective = {"train": corpus.train, "val": corpus.val}, make_objective(config, backbone)
    sources = [
        _stats(part, *pair, objective) for part, own in parts.items() for pair in own.items()
    ]
    names, rows = {store: name for name, store in corpus.train.items()}, []
    for row in batches.sequences(step):
        with objective.at(step, steps):
            batch = objective.prepare(pack([row], config.data.seq_len))
        documents = spell_out(objective, batch, corpus.tokenizer)
        rows.append(ShownRow(names[row[0]], documents, padding=int((~batch.valid).sum())))
    return DataReport(sources, steps, batches.epochs(steps), step, rows, corpus.forms)


def _stats(part: str, name: str, store: Store, objective: Objective) -> SourceStats:
    seq_len = objective.config.data.seq_len
    info, rows = store.info, store.row_count(seq_len)
    used, labels, places, truncated, left_out = info.tokens, info.tokens, rows * seq_len, 0, 0
    if isinstance(store, ChatStore):
        packing = store.packing(seq_len)
        used, labels, truncated = int(packing.pieces[:, 1].sum()), packing.labels, packing.truncated
        left_out = packing.unlabelled + packing.too_late
    if not isinstance(objective, Causal):  # it decides row by row, so these come from a sample
        batch = objective.prepare(pack(evenly_spaced([store], seq_len, _SAMPLED_ROWS), seq_len))
        used = int(batch.valid.sum())
        labels = int((batch.targets != IGNORE).sum())
        places = batch.valid.numel()
    sizes = info.documents, info.tokens, *_lengths(store), rows
    return SourceStats(part, name, *sizes, 1 - used / places, labels / used, truncated, left_out)


def _lengths(store: Store) -> tuple[int, int]:
    """Its documents' median, of a sample if they are many, and the longest."""
    starts, ends = store.offsets[:-1], store.offsets[1:]
    stride = -(-len(starts) // _AT_ONCE)
    parts = (slice(first, first + _AT_ONCE) for first in range(0, len(starts), _AT_ONCE))
    longest = max(int((ends[part] - starts[part]).max()) for part in parts)
    return int(np.median(ends[::stride] - starts[::stride])), longest

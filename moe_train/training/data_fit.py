"""Prepares a run's data, and fits to it a sequence length and a batch size that are left open."""

import math
from typing import NamedTuple

from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.run_corpus import corpus_of_run
from moe_train.config.batching import plan_batching
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.data.chat.lengths import needed_length, refuse_truncation, report_losses, sources_of
from moe_train.data.chat.store import ChatStore
from moe_train.data.corpus import Corpus, prepare_corpus
from moe_train.errors import UserError
from moe_train.training.run_dir.resume import checkpoint_to_resume, names_same_data
from moe_train.training.setup.origin import Origin

_LENGTH_MULTIPLE = 64
_CONVERSATIONS_PER_SEQUENCE = 4  # with fewer, short ones leave much of a sequence as padding
_LEAST_STEPS_PER_EPOCH = 16


class RunData(NamedTuple):
    workload: Workload  # with what the data has decided
    corpus: Corpus
    resumed: Checkpoint | None  # of an earlier start of this run


def prepare_data(workload: Workload, origin: Origin, may_resume: bool) -> RunData:
    """Open the corpus, and fill the open keys of the job's config."""
    config = workload.config
    tokenizer, limit = origin.tokenizer(config), origin.longest_sequence(config)
    corpus = None
    if is_left_to_data(workload):  # first, since an unfinished run is found by its whole config
        corpus = prepare_corpus(config.data, tokenizer)
        workload = _fit_to_data(workload, corpus, limit)
    resumed = checkpoint_to_resume(config, workload.name) if may_resume else None
    start = resumed or origin.continued
    if start and names_same_data(start.config(), config):
        corpus = corpus_of_run(config.data, tokenizer, start.manifest.state)
    corpus = corpus or prepare_corpus(config.data, tokenizer)
    _check_lengths(config, corpus, limit, start.config() if start else None)
    if not start:
        _check_chat_keys(config, corpus)
    return RunData(workload, corpus, resumed)


def is_left_to_data(workload: Workload) -> bool:
    return _has_open_length(workload.config) or _has_open_batch(workload)


def rows_in(corpus: Corpus, config: Config) -> int:
    """Count the sequences of an epoch, without the sources that wait for a stage."""
    used = (name for name, source in config.data.train.items() if source.weight != 0)
    return sum(corpus.train[name].row_count(config.data.seq_len) for name in used)


def _fit_to_data(workload: Workload, corpus: Corpus, limit: int | None) -> Workload:
    """Fill the open keys of the job's config, and return the job with its new batching.

    `limit` is the longest sequence that the model takes.
    """
    config = workload.config
    if _has_open_length(config):
        config.data.seq_len = _sequence_length(config, corpus, limit)
    if _has_open_batch(workload):
        config.train.batch_size = _batch_size(workload, rows_in(corpus, config))
    return workload._replace(batching=plan_batching(config, workload.layout.ranks))


def _check_lengths(
    config: Config, corpus: Corpus, limit: int | None, earlier: Config | None
) -> None:
    """Refuse a sequence length that cuts many conversations, unless the run had it `earlier`."""
    sources = sources_of(corpus, config.data)
    accepted = _lengths(earlier) if earlier else set()
    for length in sorted(_lengths(config)):
        if not (config.data.truncate or length in accepted):
            refuse_truncation(sources, length, limit, "set data.truncate=true")
        report_losses(sources, length)


def _check_chat_keys(config: Config, corpus: Corpus) -> None:
    stores = *corpus.train.values(), *corpus.val.values()
    if config.data.drop_unrenderable and not any(isinstance(store, ChatStore) for store in stores):
        raise UserError(
            "data.drop_unrenderable has no effect, since no source has conversations; leave it out"
        )


def _has_open_length(config: Config) -> bool:
    return not config.data.is_given("seq_len") and config.data.format != "events"


def _has_open_batch(workload: Workload) -> bool:
    file = workload.layout.deepspeed
    has_accumulation = bool(file and file.get("gradient_accumulation_steps"))
    is_given = has_accumulation or workload.config.train.is_given("batch_size")
    return workload.config.is_fine_tune and not is_given


def _lengths(config: Config) -> set[int]:
    return {config.at(step).data.seq_len for step in config.first_steps}


def _sequence_length(config: Config, corpus: Corpus, limit: int | None) -> int:
    length = config.data.seq_len  # the default for text, or the parent run's
    needed = needed_length(sources_of(corpus, config.data))
    parts = config.train.sequence_parallel
    multiple = math.lcm(_LENGTH_MULTIPLE, parts)
    has_text = not all(isinstance(store, ChatStore) for store in corpus.train.values())
    if needed > length:
        length = _rounded_up(needed, multiple)
    elif needed and config.model.pretrained and not (has_text or config.run.init_from):
        length = min(length, _rounded_up(_CONVERSATIONS_PER_SEQUENCE * needed, multiple))
    return min(length, limit - limit % parts) if limit else length


def _batch_size(workload: Workload, sequences: int) -> int:
    size = workload.config.train.batch_size
    while size > 1 and size * _LEAST_STEPS_PER_EPOCH > sequences:
        size //= 2
    micro_batch = workload.config.train.micro_batch_size
    return _rounded_up(
        size, workload.batching.ranks * (1 if micro_batch == "auto" else micro_batch)
    )


def _rounded_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple

"""Opens a run's data, and fits to it a sequence length and a batch size that were left open."""

import math
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from moe_train.checkpoint.reader import Checkpoint
from moe_train.checkpoint.run_corpus import corpus_of_run
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.data.chat.lengths import needed_length, refuse_truncation, report_losses, sources_of
from moe_train.data.chat.store import ChatStore
from moe_train.data.corpus import Corpus, prepare_corpus
from moe_train.data.modality import modality_of
from moe_train.data.source_keys import check_chat_keys
from moe_train.errors import UserError
from moe_train.optim.schedules import total_steps
from moe_train.training.on_policy.prompts import prompt_corpus, prompt_stores

_LENGTH_MULTIPLE = 64
_CONVERSATIONS_PER_SEQUENCE = 4  # with fewer, short ones leave much of a sequence as padding
_LEAST_STEPS_PER_EPOCH = 16


def open_corpus(
    config: Config, tokenizer: PreTrainedTokenizerBase | None, continued: Checkpoint | None
) -> Corpus:
    """Return the run's tokens. A run that continues on the same data gets those that it had."""
    if config.objective.samples_batches:
        assert tokenizer is not None  # such a run starts from a trained model
        return prompt_corpus(config.data, tokenizer)
    if continued and _data_without_folders(continued.config()) == _data_without_folders(config):
        return corpus_of_run(config.data, tokenizer, continued.manifest.state)
    corpus = prepare_corpus(config.data, tokenizer)
    if not continued:
        check_chat_keys(config.data, [*corpus.train.values(), *corpus.val.values()])
    return corpus


def fit_to_data(
    workload: Workload, corpus: Corpus, limit: int | None, continued: Checkpoint | None
) -> Workload:
    """Fill the open keys of the workload's config, and return it with its new batching.

    Args:
        limit: the longest sequence that the model takes.
    """
    config = workload.config
    if config.objective.samples_batches:
        config.data.seq_len = _length_for_samples(config, corpus, limit, continued)
    elif _has_open_length(config):
        config.data.seq_len = _sequence_length(config, corpus, limit)
    if _has_open_batch(workload):
        config.train.batch_size = _batch_size(workload, _sequences_per_epoch(config, corpus))
    _check_lengths(config, corpus, limit, continued)
    return Workload.of(config, workload.layout)


def is_left_to_data(workload: Workload) -> bool:
    return _has_open_length(workload.config) or _has_open_batch(workload)


def count_steps(config: Config, corpus: Corpus) -> int:
    """Return the run's length in steps, in whichever unit the config gives it."""
    return total_steps(config, _sequences_per_epoch(config, corpus))


def _data_without_folders(config: Config) -> dict[str, Any]:
    """Return the `data` section with only the names of its files, which may have moved."""
    data = config.data.model_dump(mode="json", exclude={"truncate"})
    for source in [*data["train"].values(), *(data["val"] or {}).values()]:
        source["path"] = [Path(location).name for location in source["path"]]
    return data | {key: Path(data[key] or "").name for key in ("tokenizer", "chat_template")}


def _sequences_per_epoch(config: Config, corpus: Corpus) -> int:
    """Count the training sequences, without those of sources that wait for a stage."""
    used = (name for name, source in config.data.train.items() if source.weight != 0)
    return sum(corpus.train[name].row_count(config.data.seq_len) for name in used)


def _has_open_length(config: Config) -> bool:
    return not config.data.is_given("seq_len") and not modality_of(config.data).shapes_model


def _has_open_batch(workload: Workload) -> bool:
    file = workload.layout.deepspeed
    has_accumulation = bool(file and file.get("gradient_accumulation_steps"))
    is_given = has_accumulation or workload.config.train.is_given("batch_size")
    return workload.config.is_fine_tune and not is_given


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


def _length_for_samples(
    config: Config, corpus: Corpus, limit: int | None, continued: Checkpoint | None
) -> int:
    """Return a length that holds the longest prompt with the longest completion."""
    stores = prompt_stores(corpus.train) + prompt_stores(corpus.val)
    longest = max((store.longest() for store in stores), key=lambda row: len(row.ids))
    most_new = config.objective.max_new_tokens
    needed = len(longest.ids) + most_new - 1  # the last token is only predicted
    need = (
        f"{longest.place}: its prompt of {len(longest.ids):,} tokens needs a sequence of "
        f"{needed:,} with objective.max_new_tokens={most_new}"
    )
    if limit and needed > limit:
        raise UserError(f"{need}, and the model takes at most {limit:,}; shorten one of the two")
    if _has_open_length(config):
        rounded = _rounded_up(needed, _LENGTH_MULTIPLE)
        return min(rounded, limit or rounded)
    if needed > config.data.seq_len:
        remedy = "leave that out"
        if continued:
            remedy = "a run keeps that, so shorten one of the two, or go on by run.init_from"
        raise UserError(f"{need}, but data.seq_len is {config.data.seq_len}; {remedy}")
    return config.data.seq_len


def _batch_size(workload: Workload, sequences: int) -> int:
    train = workload.config.train
    size = train.batch_size
    while size > 1 and size * _LEAST_STEPS_PER_EPOCH > sequences:
        size //= 2
    micro_batch = 1 if train.micro_batch_size == "auto" else train.micro_batch_size
    micro_batch //= math.gcd(micro_batch, workload.config.step_sequences // train.batch_size)
    return _rounded_up(size, workload.batching.ranks * micro_batch)


def _check_lengths(
    config: Config, corpus: Corpus, limit: int | None, continued: Checkpoint | None
) -> None:
    """Refuse a sequence length that cuts many conversations, unless the run has had it before."""
    sources = sources_of(corpus, config.data)
    accepted = continued.config().sequence_lengths if continued else []
    for length in config.sequence_lengths:
        if not (config.data.truncate or length in accepted):
            refuse_truncation(sources, length, limit, "set data.truncate=true")
        report_losses(sources, length)


def _rounded_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple

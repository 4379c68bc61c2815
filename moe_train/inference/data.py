"""The data that a model is used on: what the user gives, or its run's own."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from moe_train.checkpoint.run_corpus import corpus_of_run
from moe_train.config.batching import Batching
from moe_train.config.schema import Config
from moe_train.data.chat.lengths import needed_length, refuse_truncation, report_losses, sources_of
from moe_train.data.corpus import Corpus, prepare_validation
from moe_train.data.modality import FileOptions, modality_of
from moe_train.data.packing import Row, pack
from moe_train.data.sampler import Sampler
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.inference.settings import (
    data_set_names,
    with_plain_loss,
    with_seq_len,
    with_validation_data,
)
from moe_train.loading.source import ModelSource
from moe_train.models.rope import longest_sequence
from moe_train.records import Batch
from moe_train.sampling.rows import PromptRow, RowEncoder
from moe_train.training.on_policy.prompts import prompt_corpus
from moe_train.training.quiz import validation_prompts

logger = logging.getLogger(__name__)

_SAMPLE_BATCH_TOKENS = 2**13


class OpenedData(NamedTuple):
    config: Config  # with the sequence length to read it at
    stores: dict[str, Store]


def open_given_data(
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    config: Config,
    paths: Sequence[str],
    options: FileOptions,
    seq_len: int | None,
) -> OpenedData:
    """Tokenise the files. Without `seq_len`, the length grows to hold the conversations whole."""
    config = with_plain_loss(config)
    if seq_len is not None:
        config = with_seq_len(config, source, seq_len)
    data = with_validation_data(config, paths, options).data
    stores = prepare_validation(data, tokenizer)
    by_label = sources_of(Corpus(tokenizer, {}, stores), data)
    if seq_len is None:
        limit = longest_sequence(source.config)
        needed = needed_length(by_label)
        if needed > config.data.seq_len:
            config = with_seq_len(config, source, min(needed, limit or needed))
        length = config.data.seq_len
        refuse_truncation(by_label, length, limit, f"give --seq-len {length}")
    report_losses(by_label, config.data.seq_len)
    return OpenedData(config, stores)


def open_sample_text(
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    config: Config,
    paths: Sequence[str],
    options: FileOptions,
    seq_len: int | None,
) -> OpenedData:
    """Open text that is only to be read, whatever the run's objective took, by data set's name."""
    if not modality_of(config.data, tokenizer).is_text:
        raise UserError(f"{source.name} is no model of text; `moe-train analyze` takes its run")
    config = with_plain_loss(config).model_copy(deep=True)
    config.data.pairs = False
    config, stores = open_given_data(source, tokenizer, config, paths, options, seq_len)
    return OpenedData(config, dict(zip(data_set_names(paths), stores.values(), strict=True)))


def sample_batches(rows: Sequence[Row], seq_len: int) -> list[Batch]:
    """Pack sequences into large batches, since an offloaded model is read once for each."""
    size = max(1, _SAMPLE_BATCH_TOKENS // seq_len)
    return [pack(rows[start : start + size], seq_len) for start in range(0, len(rows), size)]


class RunData:
    """The data that a model's run trained on. It is opened only if some of it is asked for."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source

    def validation_stores(self) -> dict[str, Store]:
        if self._source.checkpoint is None:
            raise UserError(
                f"{self._source.name} is not a run, so it has no validation text; give --data or "
                "--tasks"
            )
        remedy = "its validation text is gone; name the text to evaluate on with --data"
        return self._unchanged_corpus(remedy).val

    def validation_prompts(self, encoder: RowEncoder, limit: int) -> list[PromptRow]:
        """Return the rows that the run's own `eval.reward` would ask."""
        if self._source.checkpoint is None:
            raise UserError(
                f"{self._source.name} is not a run, so it has no validation rows; give --data"
            )
        remedy = "its validation rows are gone; name the rows to answer with --data"
        return validation_prompts(self.config, self._unchanged_corpus(remedy), encoder, limit)

    @cached_property
    def config(self) -> Config:
        """The run's own config, as it trained."""
        assert self._source.checkpoint is not None
        return self._source.checkpoint.config()

    def training_stores(self) -> Iterator[Store]:
        """Yield a run's training stores, or warn if they are gone. Another model has none."""
        if self._source.checkpoint is None:
            return
        try:
            yield from self._unchanged_corpus("no baseline can be fitted").train.values()
        except UserError as error:
            logger.warning("leaving the baselines out: %s", error)

    def require_run(self, purpose: str) -> None:
        if self._source.checkpoint is None:
            raise UserError(
                f"{purpose} needs a run's training data, and {self._source.name} is not a run; "
                "give the run that it came from"
            )

    def first_batches(self, config: Config, batching: Batching, tokens: int) -> list[Batch]:
        """Return the run's first sequences, with at least that many tokens if it has them."""
        corpus = self._unchanged_corpus("the training rows that this needs are gone; restore them")
        sampler = Sampler(corpus.train, config.data, batching, config.data_seed)
        sequences = min(sampler.rows, -(-tokens // config.data.seq_len))
        return list(sampler.batches(range(sequences)))

    def _unchanged_corpus(self, consequence: str) -> Corpus:
        assert self._source.checkpoint is not None
        if self._corpus.fingerprint() != self._source.checkpoint.manifest.state["corpus"]:
            raise UserError(f"the run's data has changed since it trained, so {consequence}")
        return self._corpus

    @cached_property
    def _corpus(self) -> Corpus:
        checkpoint = self._source.checkpoint
        assert checkpoint is not None
        config = self.config.at(checkpoint.manifest.step)
        if config.objective.samples_batches:
            return prompt_corpus(config.data, self._source.tokenizer())
        has_inherited_tokenizer = config.inherits_model
        tokenizer = self._source.tokenizer() if has_inherited_tokenizer else None
        return corpus_of_run(config.data, tokenizer, checkpoint.manifest.state)

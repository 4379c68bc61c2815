"""A trained run, opened on one process to be used."""

import logging
from collections.abc import Iterator
from functools import cached_property

from transformers import PreTrainedModel

from moe_train.analysis.budget import set_budget
from moe_train.checkpoint.run_corpus import corpus_of_run
from moe_train.data.corpus import Corpus
from moe_train.data.sampler import Sampler
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.inference.opened_model import OpenedModel
from moe_train.loading.frozen_model import frozen_model
from moe_train.loading.saved_model import SavedRun
from moe_train.models.moe.routed_layer import path_routers
from moe_train.models.rope import longest_sequence
from moe_train.objectives.score import total_of
from moe_train.records import Batch

logger = logging.getLogger(__name__)

_PRICING_TOKENS = 2**13


class Trained(OpenedModel):
    def __init__(self, saved: SavedRun) -> None:
        self.checkpoint = saved.checkpoint
        self.step = step = self.checkpoint.manifest.step
        super().__init__(saved, self.checkpoint.config().at(step))

    @cached_property
    def model(self) -> PreTrainedModel:
        return frozen_model(self.checkpoint._source, self.ranks.device)

    def longest_sequence(self) -> int | None:
        return longest_sequence(self.checkpoint.backbone())

    @cached_property
    def _corpus(self) -> Corpus:
        inherits = self.config.is_fine_tune or self.config.run.fork_from
        tokenizer = self.checkpoint.tokenizer() if inherits else None
        return corpus_of_run(self.config.data, tokenizer, self.checkpoint.manifest.state)

    def corpus(self, otherwise: str) -> Corpus:
        """`otherwise` ends the error's message, should the data have changed."""
        if self._corpus.fingerprint() != self.checkpoint.manifest.state["corpus"]:
            raise UserError(f"the run's data has changed since it trained, so {otherwise}")
        return self._corpus

    def validation_stores(self) -> dict[str, Store]:
        remedy = "its validation text is gone; name the text to evaluate on with --data"
        return self.corpus(remedy).val

    def training_stores(self) -> Iterator[Store]:
        """Opened only if they are asked for. None, with a warning, if the data has gone."""
        try:
            yield from self.corpus("no baseline can be fitted").train.values()
        except UserError as error:
            logger.warning("leaving the baselines out: %s", error)

    def training_batches(self, tokens: int) -> list[Batch]:
        """The run's first rows, with at least that many tokens unless there are fewer in all."""
        corpus = self.corpus("the training rows that this needs are gone; restore the data")
        sampler = Sampler(corpus.train, self.config.data, self.batching, self.config.run.seed)
        rows = min(sampler.rows, -(-tokens // self.config.data.seq_len))
        return [self.prepared(batch) for batch in sampler.batches(range(rows))]

    def spend(self, budget: float) -> None:
        """Set the price of the paths, so that they cost this much on the first training rows."""
        model = self.config.model
        if not model.paths.enabled:
            raise UserError("a budget needs a run that trained with model.paths.enabled")
        try:
            model.paths.check_budget("the budget", budget, model.moe)
        except ValueError as error:
            raise UserError(str(error)) from error
        batches = self.training_batches(_PRICING_TOKENS)

        def mean_cost() -> float:
            total = total_of(map(self.score, batches))
            return (total.path_cost / total.tokens).item()

        set_budget(path_routers(self.model), mean_cost, budget)

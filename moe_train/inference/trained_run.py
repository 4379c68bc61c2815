"""A trained run, opened on one process to be used."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch

from moe_train.analysis.budget import set_budget
from moe_train.checkpoint.catalog import open_trained
from moe_train.config.batching import plan_batching
from moe_train.config.data import DataConfig, SourceConfig
from moe_train.config.validation import validate
from moe_train.data.corpus import Corpus
from moe_train.data.earlier import corpus_of_run
from moe_train.data.sampler import Sampler
from moe_train.data.store import Store
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.models.moe.routed_layer import path_routers
from moe_train.objectives.factory import make_objective
from moe_train.objectives.score import Score, score, total_of
from moe_train.records import Batch

logger = logging.getLogger(__name__)

T = TypeVar("T")
_PRICING_TOKENS = 2**13


class Trained:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        self.checkpoint = open_trained(run)
        self.config = self.checkpoint.config()
        self.ranks = Ranks(local_device())
        self.batching = plan_batching(self.config, 1)
        self.model = self.checkpoint.model(self.ranks.device)
        self.objective = make_objective(self.config, self.model.config)

    @cached_property
    def _corpus(self) -> Corpus:
        inherits = self.config.run.init_from or self.config.model.pretrained
        tokenizer = self.checkpoint.tokenizer() if inherits else None
        return corpus_of_run(self.config.data, tokenizer, self.checkpoint.manifest.state)

    def corpus(self, otherwise: str) -> Corpus:
        """`otherwise` ends the error's message, should the data have changed."""
        if self._corpus.fingerprint() != self.checkpoint.manifest.state["corpus"]:
            raise UserError(f"the run's data has changed since it trained, so {otherwise}")
        return self._corpus

    def training_stores(self) -> Iterator[Store]:
        """Opened only if they are asked for. None, with a warning, if the data has gone."""
        try:
            yield from self.corpus("no baseline can be fitted").train.values()
        except UserError as error:
            logger.warning("leaving the baselines out: %s", error)

    def reading(
        self,
        paths: list[str],
        text_field: str | None,
        encoding: str | None,
        decimal: str | None,
        date_format: str | None,
    ) -> DataConfig:
        """The run's settings with other data in `val`, and with any of these that are given."""
        tree = self.config.model_dump(mode="json")
        data, source = tree["data"], next(iter(self.config.data.train.values()))
        if data["format"] != "events":
            if decimal or date_format:
                raise UserError("a decimal mark and a date format are for event tables")
            data["format"] = "auto"
        elif source.encoding:
            data["encoding"] = source.encoding
        if len(paths) == 1 or data["format"] == "events":
            data["val"] = {"path": paths}
        else:
            data["val"] = dict(zip(_names_for(paths), paths, strict=True))
        data["chat_template"] = None
        data |= _given(text_field=text_field, encoding=encoding)
        data["events"] |= _given(decimal=decimal, date_format=date_format)
        return validate(tree).data

    def training_batches(self, tokens: int) -> list[Batch]:
        """The run's first rows, with at least that many tokens unless there are fewer in all."""
        corpus = self.corpus("the training rows that this needs are gone; restore the data")
        sampler = Sampler(corpus.train, self.config.data, self.batching, self.config.run.seed)
        rows = min(sampler.rows, -(-tokens // self.config.data.seq_len))
        return [self.prepared(batch) for batch in sampler.batches(range(rows))]

    def prepared(self, batch: Batch) -> Batch:
        return self.objective.prepare(batch).to(self.ranks.device)

    @torch.no_grad()
    def observe(self, compute: Callable[[Batch], T], batch: Batch) -> T:
        return compute(batch.to(self.ranks.device))

    def score(self, batch: Batch) -> Score:
        return self.observe(partial(score, self.objective, self.model), batch)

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


def _names_for(paths: list[str]) -> list[str]:
    """For their metrics: the files' own, unless two are the same or one is a source's key."""
    names = [re.sub(r"[^\w-]+", "_", Path(path).name.partition(".")[0]) for path in paths]
    distinct = len(set(names) - {"", *SourceConfig.model_fields}) == len(names)
    return names if distinct else [f"{name}_{number}" for number, name in enumerate(names, 1)]


def _given(**settings: str | None) -> dict[str, str]:
    return {key: value for key, value in settings.items() if value}

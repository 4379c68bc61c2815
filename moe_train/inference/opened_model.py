"""A model on one process, as `eval` and `generate` see it, wherever it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.batching import Batching, plan_batching
from moe_train.config.data import DataConfig, SourceConfig
from moe_train.config.schema import Config
from moe_train.config.validation import validate
from moe_train.data.chat.lengths import needed_length, refuse_truncation, report_losses, sources_of
from moe_train.data.corpus import Corpus, prepare_validation
from moe_train.data.store import Store
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.loading.saved_model import SavedModel
from moe_train.models.isolation import isolated, probe_isolation
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from moe_train.objectives.score import Score, score, total_of
from moe_train.records import Batch

T = TypeVar("T")


class OpenedModel(ABC):
    """Its weights load on first use, so that a mistake in the other arguments shows at once."""

    step: int | None = None  # that a run has reached

    def __init__(self, saved: SavedModel, config: Config) -> None:
        self.saved, self.config, self.ranks = saved, config, Ranks(local_device())

    @cached_property
    @abstractmethod
    def model(self) -> PreTrainedModel:
        """In fp32 and evaluation mode."""

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.saved.tokenizer()

    @abstractmethod
    def longest_sequence(self) -> int | None: ...

    @abstractmethod
    def validation_stores(self) -> dict[str, Store]:
        """What to evaluate on when the user names no data."""

    @abstractmethod
    def training_stores(self) -> Iterable[Store]: ...

    @abstractmethod
    def training_batches(self, tokens: int) -> list[Batch]: ...

    @abstractmethod
    def spend(self, budget: float) -> None: ...

    @cached_property
    def objective(self) -> Objective:
        probe_isolation(self.model, self.observe, exact=True)  # all scoring needs the objective
        return make_objective(self.config, self.model.config)

    @property
    def batching(self) -> Batching:
        return plan_batching(self.config, 1)

    def set_seq_len(self, seq_len: int) -> None:
        """Before the objective is first used."""
        if self.config.data.format == "events":
            raise UserError("a model of events keeps its run's sequence length; drop --seq-len")
        if (longest := self.longest_sequence()) and seq_len > longest:
            raise UserError(f"--seq-len is {seq_len}, but the model takes at most {longest}")
        tree = self.config.model_dump(mode="json")
        tree["data"]["seq_len"] = seq_len
        self.config = validate(tree)

    def score_as_any_model(self) -> None:
        """By its next-token loss, if its run compared it with another. Before `objective` too."""
        if self.config.objective.uses_frozen_model:
            tree = self.config.model_dump(mode="json")
            tree["objective"], tree["data"]["pairs"] = {}, False
            self.config = validate(tree)

    def reading(
        self,
        paths: list[str],
        text_field: str | None,
        encoding: str | None,
        decimal: str | None,
        date_format: str | None,
    ) -> DataConfig:
        """Its settings with other data in `val`, and with any of these that are given."""
        tree = self.config.model_dump(mode="json")
        data = tree["data"]
        source = next(iter(self.config.data.train.values()), SourceConfig(path=paths))
        if data["format"] != "events":
            if decimal or date_format:
                raise UserError("a decimal mark and a date format are for event tables")
            data["format"], data["token_dtype"] = "auto", data["token_dtype"] or source.token_dtype
        elif source.encoding:
            data["encoding"] = source.encoding
        if len(paths) == 1 or data["format"] == "events":
            data["val"] = {"path": paths}
        else:
            data["val"] = dict(zip(names_for(paths), paths, strict=True))
        data["chat_template"] = None
        data |= _given(text_field=text_field, encoding=encoding)
        data["events"] |= _given(decimal=decimal, date_format=date_format)
        return validate(tree).data

    def stores_for(self, data: DataConfig, seq_len: int | None) -> dict[str, Store]:
        """Open `data.val`, before the objective is first used.

        Unless the user gave `seq_len`, the sequence length grows to hold the conversations whole.
        """
        stores = prepare_validation(data, self.tokenizer)
        sources = sources_of(Corpus(self.tokenizer, {}, stores), data)
        if seq_len is None:
            limit, needed = self.longest_sequence(), needed_length(sources)
            if needed > self.config.data.seq_len:
                self.set_seq_len(min(needed, limit or needed))
            length = self.config.data.seq_len
            refuse_truncation(sources, length, limit, f"give --seq-len {length}")
        report_losses(sources, self.config.data.seq_len)
        return stores

    def prepared(self, batch: Batch) -> Batch:
        return self.objective.prepare(batch).to(self.ranks.device)

    @torch.no_grad()
    def observe(self, compute: Callable[[Batch], T], batch: Batch) -> T:
        return compute(batch.to(self.ranks.device))

    def score(self, batch: Batch) -> Score:
        compute = partial(score, self.objective, self.model)
        apart = isolated(self.model, [batch], self.ranks.max)
        return total_of(self.observe(compute, part) for part in apart)


def names_for(paths: list[str]) -> list[str]:
    """For their metrics: the files' own, unless two are the same or one is a source's key."""
    names = [re.sub(r"[^\w-]+", "_", Path(path).name.partition(".")[0]) for path in paths]
    distinct = len(set(names) - {"", *SourceConfig.model_fields}) == len(names)
    return names if distinct else [f"{name}_{number}" for number, name in enumerate(names, 1)]


def _given(**settings: str | None) -> dict[str, str]:
    return {key: value for key, value in settings.items() if value}

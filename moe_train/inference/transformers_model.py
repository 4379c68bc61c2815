"""A transformers folder or hub model, opened on one process to be used."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.checkpoint.pretrained import Pretrained
from moe_train.checkpoint.reader import TRUST, trusts_code
from moe_train.config.validation import validate
from moe_train.data.store import Store
from moe_train.data.tokenizer import keep_own_start, read_tokenizer
from moe_train.errors import UserError
from moe_train.inference.opened_model import OpenedModel
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import allocate, empty_model, own_tensors
from moe_train.models.initial_weights import fill_from, whole_shards
from moe_train.records import Batch

# A training run's keys, which the loaders' messages name, and what stands for them here.
_REWORDED = {
    "model.pretrained: ": "",
    "model.trust_remote_code=true": f"{TRUST}=1",
    "data.tokenizer must be bpe, bytes, bits, or a tokenizer's folder or hub id, but": (
        "the model needs its tokenizer beside it, but"
    ),
    "data.tokenizer: ": "",
}


class TransformersModel(OpenedModel):
    """With the settings that a run would have if it started from this model."""

    def __init__(self, name: str, revision: str | None) -> None:
        with _reworded():
            self._files = Pretrained(name, revision, trusts_code())
        if reason := architecture_of(self._files.config).not_causal():
            raise UserError(f"{name} is an export, and {reason}; give the run that it came from")
        super().__init__(validate({"model": {"pretrained": self._files.name}}))
        if (longest := self.longest_sequence()) and longest < self.config.data.seq_len:
            self.set_seq_len(longest)

    @cached_property
    def model(self) -> PreTrainedModel:
        files = self._files
        with _reworded():
            files.check()
        model = empty_model(copy.deepcopy(files.config), trusted=files.trusted)
        model.generation_config.update(**files.generation())
        allocate(model, self.ranks.device)
        for shard in whole_shards(own_tensors(model).items()):
            fill_from(shard, files.lazy(shard.name))
        return model.eval()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        with _reworded():
            tokenizer = read_tokenizer(self._files.name, self._files.trusted, self._files.revision)
        keep_own_start(tokenizer)
        return tokenizer

    def longest_sequence(self) -> int | None:
        return getattr(self._files.config.get_text_config(), "max_position_embeddings", None)

    def validation_stores(self) -> dict[str, Store]:
        raise UserError(
            f"{self._files.name} is a transformers model, so it has no validation text; give "
            "--data or --tasks"
        )

    def training_stores(self) -> Iterable[Store]:
        return ()

    def training_batches(self, tokens: int) -> list[Batch]:
        raise self._needing_a_run("this")

    def spend(self, budget: float) -> None:
        raise self._needing_a_run("a budget")

    def _needing_a_run(self, what: str) -> UserError:
        return UserError(
            f"{what} needs a run's training data, and {self._files.name} is a transformers "
            "model; give the run that it came from"
        )


@contextmanager
def _reworded() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error)
        for theirs, ours in _REWORDED.items():
            message = message.replace(theirs, ours)
        raise UserError(message) from error

"""A transformers folder or hub model, opened on one process to be used."""

from collections.abc import Iterable
from functools import cached_property

from transformers import PreTrainedModel

from moe_train.config.validation import validate
from moe_train.data.store import Store
from moe_train.errors import UserError
from moe_train.inference.opened_model import OpenedModel
from moe_train.loading.saved_model import SavedFiles
from moe_train.models.builder import allocate, own_tensors
from moe_train.models.initial_weights import fill_from, whole_shards
from moe_train.models.rope import longest_sequence
from moe_train.records import Batch


class TransformersModel(OpenedModel):
    """With the settings that a run would have if it started from this model."""

    def __init__(self, saved: SavedFiles) -> None:
        self._files = saved.files
        super().__init__(saved, validate({"model": {"pretrained": saved.name}}))
        if (longest := self.longest_sequence()) and longest < self.config.data.seq_len:
            self.set_seq_len(longest)

    @cached_property
    def model(self) -> PreTrainedModel:
        model = self.saved.skeleton()
        allocate(model, self.ranks.device)
        for shard in whole_shards(own_tensors(model).items()):
            fill_from(shard, self.saved.read(shard.name))
        return model

    def longest_sequence(self) -> int | None:
        return longest_sequence(self._files.config)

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

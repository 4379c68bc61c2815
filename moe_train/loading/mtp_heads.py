"""Gives a run's starting weights their MTP heads: a parent run's, the files' own, or new ones."""

import copy
import logging
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moe_train.config.schema import Config
from moe_train.errors import UserError
from moe_train.loading.files.arrangement import Arrangement, arrangement_of
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.lazy_tensors import lazy_tensor
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.source import ModelSource, SourceView
from moe_train.loading.untrained import Untrained
from moe_train.models.architectures import architecture_of
from moe_train.models.builder import own_tensors
from moe_train.models.hf.families import facts_of
from moe_train.models.mtp.file_keys import HeadKeys, keys_of_heads
from moe_train.models.mtp.heads import (
    HEADS,
    HeadCounts,
    depth_of,
    head_counts,
    is_of_heads,
    refusal,
    set_head_counts,
    stated_heads,
)
from moe_train.models.readout import logit_scale
from moe_train.records import DTYPES, LazyTensor
from moe_train_kernels.formats import Encoding

logger = logging.getLogger(__name__)

_own_heads: WeakKeyDictionary[ModelSource, int] = WeakKeyDictionary()


def with_heads(source: ModelSource, config: Config) -> ModelSource:
    """Return the source with the `model.mtp` heads of a new run."""
    if not (config.model.mtp or head_counts(source.config).total):
        return source
    view = WithHeads(source, config.model.mtp, config.run.seed, config.is_fine_tune)
    if config.model.mtp:
        view.refuse_misfits(is_biased=config.balance.bias_rate > 0)
    return view


def own_heads(source: ModelSource) -> int:
    """Return how many heads a pretrained model has that a run can train."""
    if source not in _own_heads:  # a plan asks for each setting that it tries
        _own_heads[source] = _count_own_heads(source)
    return _own_heads[source]


def _count_own_heads(source: ModelSource) -> int:
    count = stated_heads(source.config)
    # Looking in the files downloads them, which must not come before a refusal for memory.
    may_have_any = count or facts_of(source.config).may_have_unstated_head
    files = source.files
    if files and (files.has_local_weights or (may_have_any and files.may_read_weights)):
        is_stored = keys_of_heads(source.outline, files.conversions.unused)
        count = (count or 1) if is_stored else 0
    if not count:
        return 0
    try:
        view = WithHeads(source, count)
        view.refuse_misfits()
    except UserError as error:
        logger.warning("the MTP heads of %s stay as they are. %s", source.name, error)
        return 0
    return view.stored_count


class WithHeads(SourceView):
    """A source with that many heads.

    The first ones are those that it holds itself, as a run may. Then come any in the pretrained
    model's files, and the rest start as a model from scratch does.
    """

    def __init__(
        self, base: ModelSource, count: int, seed: int = 0, adds_in_full: bool = False
    ) -> None:
        """With `adds_in_full`, heads that are new are trained whatever else is frozen."""
        super().__init__(base)
        self._count = count
        self._seed = seed
        self._held = head_counts(base.config)
        self._adds_in_full = adds_in_full
        self.added = frozenset(
            name
            for name in base.added
            if not is_of_heads(name) or depth_of(name, base.config) < count
        )

    @cached_property
    def config(self) -> PreTrainedConfig:
        trained = self.stored_count if self._adds_in_full else self._count
        if self.lora.rank and self._held.new:  # its adapters go on, and those heads have none
            trained = min(trained, self._held.total - self._held.new)
        return self._config_with(HeadCounts(self._count, new=self._count - trained))

    def _config_with(self, counts: HeadCounts) -> PreTrainedConfig:
        config = copy.deepcopy(self.base.config)
        set_head_counts(config, counts)
        return config

    @cached_property
    def stored_count(self) -> int:
        """How many of its heads have been trained before."""
        if self._count <= self._held.total:
            return self._count
        if self.files and not self.files.may_read_weights:
            return min(self._count, stated_heads(self.base.config))
        if self._weights is None:
            return self._held.total
        tensors = own_tensors(self._conversions.model)
        lacking = (name for name in filter(is_of_heads, tensors) if not self._fits(name))
        depths = (depth_of(name, self.base.config) for name in lacking)
        return min((depth for depth in depths if depth >= self._held.total), default=self._count)

    def refuse_misfits(self, is_biased: bool = False) -> None:
        """Refuse a model that cannot take the heads. `is_biased` is as for its export."""
        model = self.outline  # which refuses those that transformers cannot build
        architecture = architecture_of(model.config)
        if logit_scale(model) is None:
            raise refusal(model, "its logits are more than a matmul, which is all that theirs are")
        form = architecture.export_form(is_biased)
        if form and form.obstacle:
            raise refusal(model, f"no class of transformers could load them, with {form.obstacle}")
        if self.stored_count < self._count and not architecture.is_ours:
            self._refuse_unexportable()

    def _refuse_unexportable(self) -> None:
        """Refuse new heads that an export would have no keys for."""
        model = self.outline
        tensors = own_tensors(model)
        depths = {name: depth_of(name, self.config) for name in filter(is_of_heads, tensors)}
        new = [name for name, depth in depths.items() if depth >= self.stored_count]
        if self._weights:
            taken = keys_of_heads(model, self._conversions.unused)
            taken += [key for name in new for key in self._conversions.keys_of(name)]
            if taken:
                reason = f"its files have a head that transformers cannot load, as in {taken[0]}"
                raise refusal(model, reason)
        first = f"{HEADS}.layers.{model.config.get_text_config().num_hidden_layers}."
        of_first = {name: tensors[name] for name in tensors if name.startswith(first)}
        HeadKeys(model).with_new_keys(of_first)

    @cached_property
    def _weights(self) -> WeightFiles | None:
        """The pretrained model's files, or what a run has kept of them, if they can be read."""
        if architecture_of(self.base.config).is_ours:
            return None
        if self.files:
            return self.files.weights if self.files.may_read_weights else None
        return self.original.weights if self.original and self.original.carried else None

    @cached_property
    def _conversions(self) -> Conversions:
        assert self._weights is not None
        model = self.build(self._config_with(HeadCounts(self._count)))
        return Conversions(model, self._weights.stored)

    @cached_property
    def _untrained(self) -> Untrained:
        return Untrained(self.config, self._seed, self.trusted)

    def _fits(self, name: str) -> bool:
        """Return whether the files have all of a tensor."""
        assert self._weights is not None
        conversions = self._conversions
        return conversions.assembled_shape(name, self._weights.stored) == conversions.shape_of(name)

    def leaves_alone(self, name: str) -> bool:
        return not is_of_heads(name) or depth_of(name, self.base.config) < self._held.total

    def _is_in_files(self, name: str) -> bool:
        is_stored = depth_of(name, self.base.config) < self.stored_count
        return is_stored and self._weights is not None and bool(self._conversions.keys_of(name))

    def _arrangement(self, name: str) -> Arrangement | None:
        if not (self._weights and self._weights.method and self._is_in_files(name)):
            return None
        return arrangement_of(self._weights, self._conversions, name)

    def tensor(self, name: str) -> Tensor | LazyTensor | None:
        if self.leaves_alone(name):
            return self.base.tensor(name)
        if depth_of(name, self.base.config) >= self.stored_count:
            return self._untrained.tensor(name)
        if not (self._weights and self._is_in_files(name)):  # such as a router's state
            return None
        if (arrangement := self._arrangement(name)) and (encoding := arrangement.encoding()):
            return arrangement.held(encoding)
        return lazy_tensor(self._weights, self._conversions, name)

    def encoding(self, name: str) -> Encoding | None:
        if self.leaves_alone(name):
            return self.base.encoding(name)
        arrangement = self._arrangement(name)
        return arrangement.encoding() if arrangement else None

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.base.stored_dtype(name) if self.leaves_alone(name) else DTYPES[self.dtype()]

    def check(self) -> None:
        self.base.check()
        if self._count < self._held.total:
            logger.warning(
                "with model.mtp=%d, this run and its exports leave out heads that %s has trained. "
                "To keep them as they are, export that run, and give the folder as "
                "model.pretrained",
                *(self._count, self.name),
            )

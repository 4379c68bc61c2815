"""The tensors of a transformers folder: their names, their pieces and their dtypes."""

import re
from collections.abc import Iterator
from itertools import chain, groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from moe_train.checkpoint.reader import Checkpoint
from moe_train.errors import TrainingError
from moe_train.loading.files.conversions import Conversions
from moe_train.models.builder import own_tensors
from moe_train.models.hf.export_forms import ExportForm
from moe_train.records import DTYPES

_PRECISIONS = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}


class ExportedTensors:
    """As the pretrained model's files had them, and otherwise as the family has them on the hub."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        form: ExportForm,
        target: PreTrainedModel,
        precision: str | None,
    ) -> None:
        self._form, self._target, self._read = form, target, checkpoint.reader()
        self._original, self._own = checkpoint.original, own_tensors(target)
        self._parameters = dict(target.named_parameters())
        stored = self._original.dtypes if self._original else {}
        self._conversions = Conversions(target, stored)
        usual = checkpoint.config().model.dtype or "fp32"
        is_chosen = precision in DTYPES
        self.precision = str(precision) if is_chosen else usual  # unless a tensor has its own
        keys = {name: self._conversions.keys_of(name) for name in self._own}
        kinds = {name: _PRECISIONS.get(stored[own[0]]) for name, own in keys.items() if own}
        # Unless the user has chosen another, here or as the run's `model.dtype`.
        is_as_stored = not is_chosen and usual == kinds.get(self._largest())
        self._precisions = {name: kind for name, kind in kinds.items() if kind and is_as_stored}

    @property
    def is_exact(self) -> bool:
        """Whether every weight is written in fp32."""
        return {self.precision, *self._precisions.values()} == {"fp32"}

    def _largest(self) -> str:
        return max(self._own, key=lambda name: self._own[name].numel())

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in chain(self._conversions.take_apart(self._tensor), self._new()):
            yield key, tensor.clone(memory_format=torch.contiguous_format)
        if self._original:
            yield from ((key, self._original.read(key)) for key in self._original.carried)

    def _new(self) -> Iterator[tuple[str, Tensor]]:
        """Those that no pretrained model's files had. One may join several of a module's."""
        new = (name for name in self._own if not self._conversions.keys_of(name))
        for _, names in groupby(new, key=joined_within):
            tensors = {name: self._tensor(name) for name in names}
            yield from revert_weight_conversion(self._target, tensors).items()

    def _tensor(self, name: str) -> Tensor:
        if name not in self._own:  # a tied weight's other name
            tied = self._target.get_parameter(name)
            name = next(own for own, tensor in self._own.items() if tensor is tied)
        tensor = self.rounded(name, self._form.tensor(self._read, name, self._own[name].shape))
        if name in self._parameters and not tensor.isfinite().all():
            raise TrainingError(f"{name} is not finite in {tensor.dtype}, so nothing was exported")
        return tensor

    def rounded(self, name: str, tensor: Tensor) -> Tensor:
        """A buffer, such as a router's state, is narrowed only if that loses nothing."""
        if not tensor.is_floating_point():
            return tensor
        narrow = tensor.to(DTYPES[self._precisions.get(name, self.precision)])
        is_buffer = name in self._own and name not in self._parameters
        if is_buffer and not (name in self._precisions and narrow.to(tensor).equal(tensor)):
            return tensor
        return narrow


def joined_within(name: str) -> str:
    """The part of a block that a tensor belongs to, such as `model.layers.3.self_attn`."""
    return found[0] if (found := re.match(r".*?\.\d+\.\w+", name)) else name

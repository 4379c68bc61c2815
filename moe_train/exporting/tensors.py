"""The tensors of a transformers folder: their names, their pieces and their dtypes."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from moe_train.errors import TrainingError
from moe_train.loading.files.conversions import Conversions
from moe_train.loading.original import Original
from moe_train.loading.source import ModelSource
from moe_train.loading.tensor_rows import copy_rows, is_finite, map_rows, read_whole
from moe_train.loading.views import Merged
from moe_train.models.builder import own_tensors
from moe_train.models.hf.export_forms import ExportForm
from moe_train.models.mtp.file_keys import HeadKeys
from moe_train.models.mtp.heads import is_of_heads
from moe_train.records import DTYPES, LazyTensor

_PRECISIONS = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}  # by safetensors' names


class ExportedTensors:
    """Gives an export's tensors, one at a time, with their keys in its files.

    They are laid out as the pretrained model's files had them, and otherwise as the family's are
    on the hub.
    """

    def __init__(
        self,
        source: ModelSource,
        form: ExportForm,
        target: PreTrainedModel,
        original: Original | None,
        dtype: str | None,
    ) -> None:
        """Settle each tensor's dtype. `target` is an empty model of the form's config."""
        self._merged = Merged(source)
        self._form = form
        self._target = target
        self._original = original
        self._tensors = own_tensors(target)
        self._parameters = dict(target.named_parameters())
        stored_dtypes = original.dtypes if original else {}
        self._conversions = Conversions(target, stored_dtypes)
        self.precision: str = dtype if dtype in DTYPES else source.dtype()  # of most tensors
        self._precisions = {} if dtype in DTYPES else self._stored_precisions(stored_dtypes)

    def _stored_precisions(self, stored_dtypes: dict[str, str]) -> dict[str, str]:
        """Return each tensor's precision in the pretrained files, unless the run chose another."""
        precisions = {}
        for name in self._tensors:
            keys = self._conversions.keys_of(name)
            if keys and stored_dtypes[keys[0]] in _PRECISIONS:
                precisions[name] = _PRECISIONS[stored_dtypes[keys[0]]]
        largest = max(self._tensors, key=lambda name: self._tensors[name].numel())
        return precisions if precisions.get(largest) == self.precision else {}

    @property
    def is_exact(self) -> bool:
        """Whether every weight is written in fp32."""
        return {self.precision, *self._precisions.values()} == {"fp32"}

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in chain(self._conversions.take_apart(self._tensor), self._new_tensors()):
            yield key, _copy_of(tensor)
        if self._original:
            unused = set(self._conversions.unused)  # heads that the run has trained are not
            carried = (key for key in self._original.carried if key in unused)
            yield from ((key, self._original.read(key)) for key in carried)

    def rounded(self, name: str, tensor: Tensor) -> Tensor:
        """Return a tensor in its dtype in the export. A buffer is narrowed only without loss."""
        if not tensor.is_floating_point():
            return tensor
        narrow = tensor.to(DTYPES[self._precisions.get(name, self.precision)])
        is_buffer = name in self._tensors and name not in self._parameters
        if is_buffer and not (name in self._precisions and narrow.to(tensor).equal(tensor)):
            return tensor
        return narrow

    def _new_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield those that no pretrained model's files had. One may join several of a module's."""
        new = (name for name in self._tensors if not self._conversions.keys_of(name))
        for part, names in groupby(new, key=joined_within):
            tensors = {name: read_whole(self._tensor(name)) for name in names}
            if is_of_heads(part):
                yield from HeadKeys(self._target).with_new_keys(tensors).items()
            else:
                yield from revert_weight_conversion(self._target, tensors).items()

    def _tensor(self, name: str) -> Tensor | LazyTensor:
        shape = self._tensors[name].shape
        if name in self._parameters and self._form.keeps(shape):
            return map_rows(partial(self._finished, name), self._merged.decoded(name))
        return self._finished(name, self._form.tensor(self._merged.read, name, shape))

    def _finished(self, name: str, exact: Tensor) -> Tensor:
        tensor = self.rounded(name, exact)
        if name in self._parameters and not is_finite(tensor):
            raise TrainingError(f"{name} is not finite in {tensor.dtype}, so nothing was exported")
        return tensor


def _copy_of(tensor: Tensor | LazyTensor) -> Tensor:
    """Return a contiguous copy. A lazy tensor is never held whole in a wider dtype."""
    if isinstance(tensor, Tensor):
        return tensor.clone(memory_format=torch.contiguous_format)
    whole = torch.empty(tensor.shape, dtype=tensor.read(slice(1)).dtype)
    copy_rows(tensor, into=whole)
    return whole


def joined_within(name: str) -> str:
    """Return the part of a block that a tensor belongs to, such as `model.layers.3.self_attn`."""
    found = re.match(r".*?\.\d+\.\w+", name)
    return found[0] if found else name

"""Notices writes to the weights that a lender provides, and refuses those that would be lost."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from moe_train.errors import UserError
from moe_train.models.held_weights import supplied
from moe_train.patching import change_class


class _WatchedParameter(nn.Parameter):
    """A parameter whose version also counts the writes that go through `data`."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]


class _Revision(NamedTuple):
    """What changes when a tensor is written to, is given other memory, or is cast."""

    version: int
    storage: torch.UntypedStorage  # compared by identity, since empty ones have no address
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        version = 0 if tensor.is_inference() else tensor._version  # such a tensor has none
        return cls(version, tensor.untyped_storage(), tensor.dtype)


class _Watched(NamedTuple):
    module: nn.Module
    attribute: str
    first: _Revision
    has_stand_in: bool  # which the ops take in its place

    @property
    def revision(self) -> _Revision:
        return _Revision.of(getattr(self.module, self.attribute))


class WriteWatch:
    """Compares weights with how they were when it was made.

    Attributes:
        written: the names of the weights that have been written to, and have kept the change.
    """

    def __init__(self, model: nn.Module, names: Iterable[str], drops_pages: bool) -> None:
        """Begin to watch. If the lender `drops_pages`, it reads them from their files again."""
        self.written: set[str] = set()
        self._drops_pages = drops_pages
        self._weights: dict[str, _Watched] = {}
        stand_ins = supplied(model)
        for name in names:
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            parameter = getattr(module, attribute)
            change_class(parameter, _WatchedParameter)  # an engine holds this very object
            first = _Revision.of(parameter)
            self._weights[name] = _Watched(module, attribute, first, name in stand_ins)

    @torch.compiler.disable
    def check(self) -> None:
        """Note the weights that have been written to, and refuse if such a change is lost."""
        for name, weight in self._weights.items():
            now = weight.revision
            if now == weight.first:
                continue
            if self._is_lost(weight, now):
                raise UserError(
                    f"something has written to {name}, which is frozen and is read from where it "
                    "is stored, so the change would be lost; leave it alone, or name its part in "
                    "a run's train.unfreeze, or load the model without offload"
                )
            if weight.has_stand_in:  # it has only been cast
                self._weights[name] = weight._replace(first=now)
            else:
                self.written.add(name)

    def _is_lost(self, weight: _Watched, now: _Revision) -> bool:
        if weight.has_stand_in:
            is_only_cast = now.dtype != weight.first.dtype and now.version == weight.first.version
            return not is_only_cast
        return self._drops_pages and now.storage is weight.first.storage

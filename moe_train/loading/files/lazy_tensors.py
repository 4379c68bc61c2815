"""Reads a tensor a few rows or experts at a time. A layer's experts may take many gigabytes."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import Chunk, Concatenate, MergeModulelist, Transpose

from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.records import LazyTensor


def lazy_tensor(weights: WeightFiles, conversions: Conversions, name: str) -> Tensor | LazyTensor:
    """Return a model's tensor as a lazy one, or whole if its conversion may reorder its rows."""
    _, converter, patterns = conversions.conversion_of(name)
    shape = conversions.shape_of(name)
    assemble: Callable[..., Tensor] = partial(conversions.assemble, name)
    operations = list(converter.operations) if converter else []
    first = next(iter(patterns))
    if len(operations) == 1 and getattr(operations[0], "check_dims", False):
        # It transposes whatever lacks the whole tensor's shape, as any piece of it does.
        is_as_stored = tuple(weights.stored[first].shape) == shape
        operations = [] if is_as_stored else [Transpose(operations[0].dim0, operations[0].dim1)]
    is_stacked = any(type(op) is MergeModulelist and op.dim == 0 for op in operations[:1])
    if len(shape) < 2 or not all(_keeps_rows(op, len(shape)) for op in operations[is_stacked:]):
        return assemble(weights.read)
    if is_stacked and set(Counter(patterns.values()).values()) == {shape[0]}:
        by_pattern = _keys_by_pattern(patterns)

        def read_experts(rows: slice) -> Tensor:
            return assemble(weights.read, [key for keys in by_pattern for key in keys[rows]])

        return LazyTensor(shape, read_experts)
    if is_stacked or not all(map(weights.reads_by_rows, patterns)):
        return assemble(weights.read)
    if not operations:
        return weights.lazy(first)
    return LazyTensor(shape, lambda rows: assemble(partial(weights.read, rows=rows)))


def _keeps_rows(operation: Any, ndim: int) -> bool:
    if type(operation) is Transpose and not operation.check_dims:
        return bool(operation.dim0 % ndim and operation.dim1 % ndim)
    return type(operation) in (Concatenate, Chunk) and bool(operation.dim % ndim)


def _keys_by_pattern(patterns: Mapping[str, str | None]) -> list[list[str]]:
    """Group the keys by the pattern that they matched. Each group is in the experts' order."""
    groups: dict[str | None, list[str]] = {}
    for key, pattern in patterns.items():
        groups.setdefault(pattern, []).append(key)
    return list(groups.values())

"""Reads a tensor a few rows or experts at a time. A layer's experts may take many gigabytes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import Chunk, Concatenate, Transpose

from moe_train.loading.files.conversions import Conversions
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.records import LazyTensor


def lazy_tensor(weights: WeightFiles, conversions: Conversions, name: str) -> Tensor | LazyTensor:
    """Return a model's tensor as a lazy one, or whole if its conversion may reorder its rows."""
    conversion = conversions.conversion_of(name)
    shape = conversions.shape_of(name)
    assemble: Callable[..., Tensor] = partial(conversions.assemble, name)
    operations = operations_of(weights, conversions, name)
    is_stacked = conversion.is_stacked
    if len(shape) < 2 or not all(_keeps_rows(op, len(shape)) for op in operations[is_stacked:]):
        return assemble(weights.read)
    by_pattern = conversion.keys_by_pattern()
    if is_stacked and {len(keys) for keys in by_pattern} == {shape[0]}:

        def read_experts(rows: slice) -> Tensor:
            return assemble(weights.read, [key for keys in by_pattern for key in keys[rows]])

        return LazyTensor(shape, read_experts)
    if is_stacked or not all(map(weights.reads_by_rows, conversion.patterns)):
        return assemble(weights.read)
    if not operations:
        return weights.lazy(by_pattern[0][0])
    return LazyTensor(shape, lambda rows: assemble(partial(weights.read, rows=rows)))


def operations_of(weights: WeightFiles, conversions: Conversions, name: str) -> list[Any]:
    """Return what transformers does to stored tensors to make one of the model's."""
    _, converter, patterns = conversions.conversion_of(name)
    operations = list(converter.operations) if converter else []
    if len(operations) == 1 and getattr(operations[0], "check_dims", False):
        # It transposes whatever lacks the whole tensor's shape, as any piece of it does.
        stored_shape = tuple(weights.stored[next(iter(patterns))].shape)
        is_as_stored = stored_shape == conversions.shape_of(name)
        return [] if is_as_stored else [Transpose(operations[0].dim0, operations[0].dim1)]
    return operations


def _keeps_rows(operation: Any, ndim: int) -> bool:
    if type(operation) is Transpose and not operation.check_dims:
        return bool(operation.dim0 % ndim and operation.dim1 % ndim)
    return type(operation) in (Concatenate, Chunk) and bool(operation.dim % ndim)

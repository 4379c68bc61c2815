"""Takes experts out of quantised files. The others keep their bytes, so nothing is rounded."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from moe_train.checkpoint.tensor_files import StoredTensor
from moe_train.errors import UserError
from moe_train.loading.transformers_source import TransformersSource

_SHAPE = ".weight_shape"  # ends the key under which compressed-tensors has a weight's shape


class QuantizedExperts:
    """Gives a quantised model's tensors under the keys, and in the dtypes, of its files.

    Attributes:
        names: of the model's tensors that are quantised, and have an entry for each expert.
    """

    def __init__(self, source: TransformersSource, by_expert: Iterable[str]) -> None:
        """Refuse files in which one of the tensors `by_expert` cannot be cut as it is."""
        self._weights = source.weights
        self._conversions = source.conversions
        if not self._weights.method:
            raise UserError(f"{source.name} is not quantised; leave --dtype out")
        self.names = [
            name
            for name in by_expert
            if any(map(self._weights.is_quantized, self._conversions.keys_of(name)))
        ]
        for name in self.names:
            if not (source.encoding(name) and len(self._conversions.shape_of(name)) == 3):
                raise UserError(
                    f"{source.name} has {name} in a layout that cannot be cut as it is; leave "
                    "--dtype out, to have it dequantised"
                )

    def cut(self, name: str, kept: list[int]) -> Iterator[tuple[str, Tensor]]:
        """Yield the stored tensors of a stack that has only those experts."""
        conversion = self._conversions.conversion_of(name)
        experts = self._conversions.shape_of(name)[0]
        for keys in conversion.keys_by_pattern():
            if conversion.is_stacked:  # each expert has a key of its own
                for new_key, number in zip(keys, kept, strict=False):
                    pairs = zip(self._parts(new_key), self._parts(keys[number]), strict=True)
                    yield from ((new.key, old.read()) for new, old in pairs)
            else:
                parts = self._parts(keys[0])
                yield from ((part.key, _of_experts(part, kept, experts)) for part in parts)

    def all_but(self, keys: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the stored tensors of all weights but these."""
        skipped = {part.key for key in keys for part in self._parts(key)}
        for key, stored in self._weights.headers.items():
            if key not in skipped:
                yield key, stored.read()

    def _parts(self, key: str) -> list[StoredTensor]:
        """Return the stored tensors of a weight, by the key that it would have unquantised."""
        weights = self._weights
        quantized = weights.packed.get(key) or weights.foreign.get(key)
        keys = dict.fromkeys(quantized.keys) if quantized else [key]
        return [weights.headers[part] for part in keys]


def _of_experts(part: StoredTensor, kept: list[int], experts: int) -> Tensor:
    """Return one of a stack's stored tensors, for those experts. Some hold for all of them."""
    if part.key.endswith(_SHAPE):
        shape = part.read()
        shape[0] = len(kept)
        return shape
    if part.shape[:1] != [experts]:
        return part.read()
    return torch.cat([part.read(slice(number, number + 1)) for number in kept])

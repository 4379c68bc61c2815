"""Between a model's tensors and those in its files, by transformers' conversion mappings.

Hubs keep experts apart and under older names, for one.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_train.patching import altered_copy

Read = Callable[[str], Tensor]


class _Recipe(NamedTuple):
    results: list[str]  # by their names in the model
    converter: Any  # None for a tensor that is stored as it is
    sources: dict[str, str | None]  # each stored tensor, and the pattern that it matched


class Conversions:
    """A `name` is the model's, and a `key` the files'."""

    def __init__(self, model: PreTrainedModel, keys: Iterable[str]) -> None:
        self.model = model
        self._state = dict(model.state_dict(keep_vars=True))
        self._recipes: dict[str, _Recipe] = {}
        self.unused: list[str] = []  # the keys that the model has no place for
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {own: rule for rule in self._converters for own in rule.source_patterns}
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, self._renamings, self._converters, model.base_model_prefix, self._state
            )
            if name not in self._state:
                name, pattern = key, None
            if name in self._state:
                self._add(name, by_pattern.get(pattern)).sources[key] = pattern
            else:
                self.unused.append(key)

    def _add(self, name: str, converter: Any) -> _Recipe:
        if name not in self._recipes:
            # A converter that splits a tensor is filed under its first result.
            first, *others = converter.target_patterns if converter else [""]
            results = [name, *(name.replace(first, other) for other in others)]
            self._recipes |= dict.fromkeys(results, _Recipe(results, converter, {}))
        return self._recipes[name]

    def _stored_as(self, name: str) -> str | None:
        """A tied weight may be stored under its other name."""
        if name in self._recipes or name not in self._state:
            return name if name in self._recipes else None
        aliases = (other for other in self._recipes if self._state.get(other) is self._state[name])
        return next(aliases, None)

    def keys_of(self, name: str) -> list[str]:
        """Empty if the files lack it."""
        return list(self._recipes[own].sources) if (own := self._stored_as(name)) else []

    def recipe_of(self, name: str) -> _Recipe:
        return self._recipes[self._stored_as(name) or name]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._state[name].shape)

    def assemble(self, name: str, read: Read, keys: Iterable[str] | None = None) -> Tensor:
        """`read` takes a key. With `keys`, a stack is made of only those of its experts."""
        name = self._stored_as(name) or name
        (first, *_), converter, sources = self._recipes[name]
        if converter is None:
            return read(next(iter(sources)))
        converter = copy.deepcopy(converter)
        for key in keys or sources:
            converter.add_tensor(first, key, sources[key], partial(read, key))
        made = converter.convert(first, model=self.model, config=self.model.config)[name]
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor

    def take_apart(self, read: Read) -> Iterator[tuple[str, Tensor]]:
        """The reverse, for every key that the model has a place for. `read` takes a name."""
        for name, (results, converter, sources) in self._recipes.items():
            if converter is None:
                yield from ((key, read(name)) for key in sources)
            elif name == results[0]:
                model = altered_copy(self.model, _weight_conversions=[converter])
                pieces = loading.revert_weight_conversion(model, {n: read(n) for n in results})
                # They differ from the keys only by a renaming, which keeps their order.
                ordered = sorted(pieces, key=loading.dot_natural_key)
                yield from zip(sources, map(pieces.__getitem__, ordered), strict=True)

    def reloadable(self, name: str) -> str | None:
        """A key that loads as that name, if we find one. Some rules spoil the name itself."""
        back = [rule.reverse_transform() for rule in reversed(self._renamings)]
        parts = name.split(".")
        shorter = (".".join(parts[:n] + parts[n + 1 :]) for n in range(len(parts)))
        keys = name, loading.apply_renamings(name, back), *shorter
        rules, wanted = (self._renamings, self._converters), (name, None)
        return next((key for key in keys if loading.rename_source_key(key, *rules) == wanted), None)

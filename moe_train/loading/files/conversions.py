"""Converts between a model's tensors and those in its files, by transformers' mappings.

Files on the hub keep experts apart and under older names, for one. Here a tensor's `name` is the
model's, and its `key` the files'.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from moe_train.loading.files.weight_files import Header
from moe_train.loading.tensor_rows import read_rows, read_whole, row_slices
from moe_train.models.finetune.token_rows import token_matrices
from moe_train.models.mtp.file_keys import HeadKeys, keys_of_heads
from moe_train.models.mtp.heads import heads_of
from moe_train.patching import altered_copy
from moe_train.records import LazyTensor

Read = Callable[[str], Tensor]


class Conversion(NamedTuple):
    """How some of a model's tensors are made of some in its files."""

    names: list[str]  # several, if a stored tensor is split
    converter: Any  # None for a tensor that is stored as it is
    patterns: dict[str, str | None]  # the one that each key has matched

    @property
    def is_stacked(self) -> bool:
        """Whether it begins by stacking the experts' tensors."""
        if self.converter is None:
            return False
        first = self.converter.operations[0]
        return type(first) is loading.MergeModulelist and first.dim == 0

    def keys_by_pattern(self) -> list[list[str]]:
        """Group the keys by the pattern that they matched, in the order in which they are joined.

        Each group is in the experts' order.
        """
        patterns = self.converter.source_patterns if self.converter else [None]
        groups: dict[str | None, list[str]] = {pattern: [] for pattern in patterns}
        for key, pattern in self.patterns.items():
            groups[pattern].append(key)
        return [keys for keys in groups.values() if keys]


class Conversions:
    """Matches the keys in a model's files with the tensors of that model."""

    def __init__(self, model: PreTrainedModel, keys: Iterable[str]) -> None:
        self.model = model
        self.unused: list[str] = []  # the keys that the model has no place for
        self._state = dict(model.state_dict(keep_vars=True))
        self._conversions: dict[str, Conversion] = {}
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        converters = {
            pattern: rule for rule in self._converters for pattern in rule.source_patterns
        }
        for key in sorted(keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, self._renamings, self._converters, model.base_model_prefix, self._state
            )
            if name in self._state:
                self._add(name, converters.get(pattern)).patterns[key] = pattern
            elif key in self._state:
                self._add(key, None).patterns[key] = None
            else:
                self.unused.append(key)
        self.copies: dict[str, str] = {}  # the name of the tensor that each of these keys repeats
        if heads_of(model):
            self._add_heads()

    def _add_heads(self) -> None:
        """Match the keys that the main model has left over with the tensors of its MTP heads."""
        head_keys = HeadKeys(self.model, as_text_model=True)
        matrices = token_matrices(self.model)
        # DeepSeek's heads, for one, have their own copies of these.
        shared = {".embed_tokens.weight": matrices[0], ".shared_head.head.weight": matrices[-1]}
        used = set()
        for key in keys_of_heads(self.model, self.unused):
            name, converter, pattern = head_keys.match(key)
            if name in self._state:
                self._add(name, converter).patterns[key] = pattern
                used.add(key)
            elif end := next(filter(key.endswith, shared), None):
                self.copies[key] = shared[end]
        self.unused = [key for key in self.unused if key not in used and key not in self.copies]

    def _add(self, name: str, converter: Any) -> Conversion:
        if name not in self._conversions:
            # A converter that splits a tensor is filed under its first result.
            first, *others = converter.target_patterns if converter else [""]
            names = [name, *(name.replace(first, other) for other in others)]
            self._conversions |= dict.fromkeys(names, Conversion(names, converter, {}))
        return self._conversions[name]

    def _stored_name(self, name: str) -> str | None:
        """Return the name under which a tensor is stored. A tied one may have another."""
        if name in self._conversions:
            return name
        if name not in self._state:
            return None
        tensor = self._state[name]
        return next(
            (other for other in self._conversions if self._state.get(other) is tensor), None
        )

    def keys_of(self, name: str) -> list[str]:
        """Return the keys that a tensor is made of, which are none if the files lack it."""
        stored_name = self._stored_name(name)
        return list(self._conversions[stored_name].patterns) if stored_name else []

    def conversion_of(self, name: str) -> Conversion:
        return self._conversions[self._stored_name(name) or name]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._state[name].shape)

    def assemble(self, name: str, read: Read, keys: Iterable[str] | None = None) -> Tensor:
        """Return one of the model's tensors.

        Args:
            read: gives a stored tensor by its key.
            keys: of some of a stack's experts, if it is to have only those.
        """
        name = self._stored_name(name) or name
        (first_name, *_), converter, patterns = self._conversions[name]
        if converter is None:
            return read(next(iter(patterns)))
        converter = copy.deepcopy(converter)
        for key in keys or patterns:
            converter.add_tensor(first_name, key, patterns[key], partial(read, key))
        made = converter.convert(first_name, model=self.model, config=self.model.config)[name]
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor

    def assembled_shape(self, name: str, stored: Mapping[str, Header]) -> torch.Size | None:
        """Return the shape that the files give a tensor, or None if they have no parts that fit."""
        if not self.keys_of(name):
            return None

        def read_empty(key: str) -> Tensor:
            return torch.empty(stored[key].shape, device="meta")

        try:
            return self.assemble(name, read_empty).shape
        except (RuntimeError, ValueError, KeyError):
            return None

    def take_apart(
        self, values: Callable[[str], Tensor | LazyTensor]
    ) -> Iterator[tuple[str, Tensor | LazyTensor]]:
        """Yield each key that the model has a place for, with its tensor. `values` takes a name.

        Where the files keep a stack's experts apart, only a few of them are read at a time.
        """
        # A tied weight is asked for by its first name.
        first_names = {tensor: name for name, tensor in reversed(self._state.items())}
        for name, (names, converter, patterns) in self._conversions.items():
            if converter is None:
                yield from ((key, values(first_names[self._state[name]])) for key in patterns)
            elif experts := self._keys_by_expert(name):
                stack = values(name)
                for rows in row_slices(stack.shape):
                    keys = chain.from_iterable(experts[rows])
                    yield from self._reverted(converter, {name: read_rows(stack, rows)}, keys)
            elif name == names[0]:
                tensors = {each: read_whole(values(each)) for each in names}
                yield from self._reverted(converter, tensors, patterns)
        yield from ((key, values(name)) for key, name in self.copies.items())

    def _keys_by_expert(self, name: str) -> list[tuple[str, ...]]:
        """Return each expert's keys, if the tensor is a stack that is made of them one by one."""
        conversion = self._conversions[name]
        others = conversion.converter.operations[1:]
        keeps_experts = all(type(op) is loading.Concatenate and op.dim > 0 for op in others)
        if not (len(conversion.names) == 1 and conversion.is_stacked and keeps_experts):
            return []
        by_pattern = conversion.keys_by_pattern()
        has_every_expert = {len(keys) for keys in by_pattern} == {*self.shape_of(name)[:1]}
        return list(zip(*by_pattern, strict=True)) if has_every_expert else []

    def _reverted(
        self, converter: Any, tensors: dict[str, Tensor], keys: Iterable[str]
    ) -> Iterator[tuple[str, Tensor]]:
        model = altered_copy(self.model, _weight_conversions=[converter])
        pieces = loading.revert_weight_conversion(model, tensors)
        # They differ from the keys only by a renaming, which keeps their order.
        ordered = [pieces[key] for key in sorted(pieces, key=loading.dot_natural_key)]
        return zip(sorted(keys, key=loading.dot_natural_key), ordered, strict=True)

    def reloadable(self, name: str) -> str | None:
        """Return a key that loads as that name, if we find one. Some rules spoil the name."""
        reverse_rules = [rule.reverse_transform() for rule in reversed(self._renamings)]
        parts = name.split(".")
        shorter = (".".join(parts[:n] + parts[n + 1 :]) for n in range(len(parts)))
        for key in (name, loading.apply_renamings(name, reverse_rules), *shorter):
            if loading.rename_source_key(key, self._renamings, self._converters) == (name, None):
                return key
        return None

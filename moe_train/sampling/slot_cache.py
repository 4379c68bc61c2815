"""A transformers cache in which each sequence has a slot, and a position of its own.

Its buffers change only in `resize`, so a decoding step has fixed shapes and addresses.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.cache_utils import (
    CacheLayerMixin,
    LinearAttentionLayer,
    get_layer_types_and_kwargs,
)

from moe_train_kernels.precision import product_dtype

# The kinds of layer that slots can hold, each with the kind whose mask it takes in a step.
MASK_NAMES = {
    "full_attention": "full_attention",
    "hybrid": "full_attention",
    "sliding_attention": "sliding_attention",
    "hybrid_sliding": "sliding_attention",
    **dict.fromkeys(["linear_attention", "conv", "dummy", "moe", "mlp"], "none"),
}


class SlotLayer(CacheLayerMixin):
    """Keys and values [slots, heads, places, size]. Position p lies at place p modulo `places`.

    Only a sliding window ever comes round. Attention does not depend on the order of its keys.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, like: Any) -> None:
        self.window: int | None = getattr(like, "sliding_window", None)
        self.is_sliding = self.window is not None
        self.next_places = torch.empty(0)  # [slots, 1, 1, 1], where this step's tokens go
        self.lazy_initialization(like.keys, like.values)

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = (
            like.new_empty(0, like.shape[1], 0, like.shape[3], dtype=product_dtype(like))
            for like in (keys, values)
        )
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for held, new in ((self.keys, keys), (self.values, values)):
            held.scatter_(2, self.next_places.expand_as(new), new.to(held.dtype))
        return self.keys, self.values

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def get_seq_length(self) -> int:
        return self.get_max_length() - 1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def resize(self, kept: Tensor, slots: int, capacity: int) -> None:
        places = min(capacity, self.window or capacity)
        shared = min(places, self.get_max_length())

        def resized(old: Tensor) -> Tensor:
            new = old.new_zeros(slots, old.shape[1], places, old.shape[3])
            new[: len(kept), :, :shared] = old[kept, :, :shared]
            return new

        self.keys = resized(self.keys)
        self.values = resized(self.values)

    def fill(self, slots: Tensor, source: Any, rows: Tensor, lengths: Tensor) -> None:
        """Copy rows that are padded on the left. The padding lands beyond each one's length."""
        places = self.get_max_length()
        count = min(places, source.keys.shape[2])
        targets = (lengths[:, None] + torch.arange(-count, 0, device=lengths.device)) % places
        for held, new in ((self.keys, source.keys), (self.values, source.values)):
            held[slots[:, None], :, targets] = new[rows, :, -count:].transpose(1, 2).to(held.dtype)


class RecurrentSlotLayer(LinearAttentionLayer):
    """The states [slots, ...] of transformers' own layer already have fixed addresses."""

    def __init__(self, like: LinearAttentionLayer) -> None:
        LinearAttentionLayer.__init__(self, like.number_of_states)
        self.dtype = like.dtype
        self.device = like.device
        self.conv_states = dict(like.conv_states)
        self.recurrent_states = dict(like.recurrent_states)
        self.conv_kernel_size = dict(like.conv_kernel_size)
        self.has_previous_state = dict(like.has_previous_state)
        self.is_conv_states_initialized = dict(like.is_conv_states_initialized)
        self.is_recurrent_states_initialized = dict(like.is_recurrent_states_initialized)
        self.cumulative_length_linear = like.cumulative_length_linear.clone()


class HybridSlotLayer(SlotLayer, RecurrentSlotLayer):
    """A layer with both attention and recurrent states."""

    def __init__(self, like: Any) -> None:
        RecurrentSlotLayer.__init__(self, like)
        SlotLayer.__init__(self, like)


class SlotCache(Cache):
    def __init__(self, like: Cache) -> None:
        """Make a cache of no slots, for what a model has put into one of transformers' own."""
        super().__init__(layers=[_slot_layer(layer) for layer in like.layers])
        self.attention_layers = [layer for layer in self.layers if isinstance(layer, SlotLayer)]
        # The model then takes all sequences to be equally long, which is true only of a lone one.
        self.was_asked_for_length = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_asked_for_length = True
        return int(super().get_seq_length(layer_idx))

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        self.was_asked_for_length = True
        sizes: tuple[int, int] = super().get_mask_sizes(query_length, layer_idx)
        return sizes

    def begin_step(self, positions: Tensor) -> None:
        """Take the position of each slot's new token."""
        sizes = {layer.get_max_length() for layer in self.attention_layers}
        next_places = {size: (positions % size).view(-1, 1, 1, 1) for size in sizes}
        for layer in self.attention_layers:
            layer.next_places = next_places[layer.get_max_length()]

    def resize(self, kept: Tensor, slots: int, capacity: int) -> None:
        """Move the `kept` slots to the front of new buffers, a layer at a time."""
        for layer in self.attention_layers:
            layer.resize(kept, slots, capacity)
        for states, key in _recurrent_states(self):
            old = states[key]
            states[key] = old.new_zeros(slots, *old.shape[1:])
            states[key][: len(kept)] = old[kept]

    def fill(self, slots: Tensor, source: Cache, rows: Tensor, lengths: Tensor) -> None:
        """Copy rows of transformers' own cache, which hold that many tokens, into slots."""
        for layer, source_layer in zip(self.layers, source.layers, strict=True):
            if isinstance(layer, SlotLayer):
                layer.fill(slots, source_layer, rows, lengths)
        pairs = zip(_recurrent_states(self), _recurrent_states(source), strict=True)
        for (states, key), (source_states, _) in pairs:
            states[key][slots] = source_states[key][rows]


def _slot_layer(like: Any) -> Any:
    """Return the layer that takes the place of one of transformers'. An unused one stays."""
    has_keys = getattr(like, "keys", None) is not None
    if isinstance(like, LinearAttentionLayer):
        return HybridSlotLayer(like) if has_keys else RecurrentSlotLayer(like)
    return SlotLayer(like) if has_keys else like


def _recurrent_states(cache: Cache) -> Iterator[tuple[dict[int, Tensor], int]]:
    """Yield where each state [rows, ...] is kept: a layer's table, and its key there."""
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionLayer):
            for states in (layer.conv_states, layer.recurrent_states):
                yield from ((states, key) for key, state in states.items() if state is not None)


def fits_slots(cache: Cache | None, config: PreTrainedConfig) -> bool:
    """Return whether a model's cache holds only what slots can."""
    if type(cache) is not DynamicCache:
        return False
    kinds, options = get_layer_types_and_kwargs(config)
    windows = {option.get("sliding_window") for option in options} - {None}
    return set(kinds) <= MASK_NAMES.keys() and len(windows) <= 1


def holds_only_keys(cache: Cache | None) -> bool:
    """Return whether a cache is of transformers' general kinds, and has no recurrent states."""
    if cache is None or type(cache) is not DynamicCache:
        return False
    return all(
        type(layer).__module__ == Cache.__module__ and not isinstance(layer, LinearAttentionLayer)
        for layer in cache.layers
    )


class CacheSize:
    """The bytes that one sequence takes in a cache, measured on one that holds a single row."""

    def __init__(self, cache: Cache | None) -> None:
        self._fixed = 0
        self._by_window: dict[int | None, int] = {}  # for each token
        if not isinstance(cache, Cache):
            return
        self._fixed = sum(states[key].nbytes for states, key in _recurrent_states(cache))
        for layer in cache.layers:
            if getattr(layer, "keys", None) is not None and layer.keys.numel():
                window = getattr(layer, "sliding_window", None)
                per_token = (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[-2]
                self._by_window[window] = self._by_window.get(window, 0) + per_token

    def at(self, length: int) -> int:
        sizes = (size * min(length, window or length) for window, size in self._by_window.items())
        return self._fixed + sum(sizes)

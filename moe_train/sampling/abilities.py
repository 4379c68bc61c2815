"""Finds out, once for a model, how its sequences can be batched."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import Cache

from moe_train.models.hf.wrappers import causal_lm_of
from moe_train.models.isolation import mixes_only_by_attention
from moe_train.models.rope import rope_follows_length
from moe_train.sampling.forward import Forward
from moe_train.sampling.slot_attention import SlotAttention
from moe_train.sampling.slot_cache import CacheSize, SlotCache, fits_slots

_TRIAL_LENGTH = 2


class Abilities(NamedTuple):
    takes_slots: bool  # or else it decodes in cohorts of equal length
    takes_padding: bool  # on the left of prompts
    takes_parts: bool  # of a prompt, one pass after another
    cache_size: CacheSize


_found: WeakKeyDictionary[nn.Module, Abilities] = WeakKeyDictionary()


def abilities_of(forward: Forward) -> Abilities:
    """Return them. The first call for a model runs it on three tokens, alike on every rank."""
    model = forward.model
    if model not in _found:
        cache = forward.on_filler(_TRIAL_LENGTH).cache
        has_fixed_rope = not rope_follows_length(model.config)
        takes_slots = (
            has_fixed_rope
            and forward.takes_positions
            and causal_lm_of(model)._supports_attention_backend
            and fits_slots(cache, forward.config)
            and not _asks_for_length(forward, cache)
        )
        _found[model] = Abilities(
            takes_slots,
            takes_padding=takes_slots and mixes_only_by_attention(model),
            takes_parts=has_fixed_rope and cache is not None,
            cache_size=CacheSize(cache),
        )
    return _found[model]


def _asks_for_length(forward: Forward, prefilled: Cache) -> bool:
    """Return whether a step wants one length from the cache, beside its positions and masks."""
    zero = torch.zeros(1, dtype=torch.int64, device=forward.device)
    position = zero + _TRIAL_LENGTH
    cache = SlotCache(prefilled)
    cache.resize(zero[:0], 1, _TRIAL_LENGTH + 1)
    cache.fill(zero, prefilled, zero, position)
    with SlotAttention(forward).stepping(cache, position) as inputs:
        forward(zero[None], position[None], cache, **inputs)
    return cache.was_asked_for_length

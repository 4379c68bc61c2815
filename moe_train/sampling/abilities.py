"""Finds out, once for a model, how its sequences can be batched."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import Cache
from transformers.cache_utils import ALL_COMPRESSED_CACHES

from moe_train.models.hf.wrappers import causal_lm_of, text_model_of
from moe_train.models.isolation import mixes_only_by_attention
from moe_train.models.rope import rope_follows_length
from moe_train.sampling.forward import Forward
from moe_train.sampling.slot_attention import SlotAttention
from moe_train.sampling.slot_cache import CacheSize, SlotCache, fits_slots, holds_only_keys

_TRIAL_LENGTH = 2


class Abilities(NamedTuple):
    takes_slots: bool  # or else it decodes in cohorts
    takes_padding: bool  # on the left of prompts
    takes_parts: bool  # of a prompt, one pass after another. Some recurrent layers would start anew
    cache_size: CacheSize


_found: WeakKeyDictionary[nn.Module, Abilities] = WeakKeyDictionary()


def abilities_of(forward: Forward) -> Abilities:
    """Return them. The first call for a model runs it on four tokens, alike on every rank."""
    model = forward.model
    if model not in _found:
        cache = forward.on_filler(_TRIAL_LENGTH).cache
        has_fixed_rope = not rope_follows_length(model.config)
        takes_slots = (
            has_fixed_rope
            and forward.takes_positions
            and text_model_of(causal_lm_of(model))._can_set_attn_implementation()
            and fits_slots(cache, forward.config)
            and _keeps_to_slots(forward, cache)
        )
        takes_parts = has_fixed_rope and holds_only_keys(cache)
        if takes_slots:
            takes_padding = mixes_only_by_attention(model)
        else:  # transformers' compressed caches count each row's own tokens
            kinds = getattr(forward.config, "layer_types", None) or ()
            takes_padding = takes_parts and not ALL_COMPRESSED_CACHES.isdisjoint(kinds)
        _found[model] = Abilities(takes_slots, takes_padding, takes_parts, CacheSize(cache))
    return _found[model]


def _keeps_to_slots(forward: Forward, prefilled: Cache) -> bool:
    """Return whether a step goes by its positions and masks alone.

    Two slots hold the same sequence, and differ only in a place that the mask hides.
    """
    slots = torch.arange(2, device=forward.device)
    zeros = torch.zeros_like(slots)
    positions = zeros + _TRIAL_LENGTH
    cache = SlotCache(prefilled)
    cache.resize(slots[:0], len(slots), _TRIAL_LENGTH + 2)
    cache.fill(slots, prefilled, zeros, positions)
    for layer in cache.attention_layers:
        layer.values[1, :, _TRIAL_LENGTH + 1 :] = 1000
    with SlotAttention(forward).stepping(cache, positions) as inputs:
        clean, soiled = forward(zeros[:, None], positions[:, None], cache, **inputs).logits.float()
    sees_hidden_place = (clean - soiled).norm() > 0.01 * clean.norm()
    return not (cache.was_asked_for_length or sees_hidden_place)

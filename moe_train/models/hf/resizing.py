"""Gives a transformers config other sizes, and keeps its proportions.

Families share no schema, but they do share how they name their keys. So each key follows one of
our sizes by its name, and changes by the factor that this size does.
"""

import re
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]  # as in a config.json
Sizes = Mapping[str, Any]  # by their keys in the `model` section, and `vocabulary`

# The first pattern that matches a key says which size it follows.
_FOLLOWED_SIZES = {
    r"vocab_size(_base|_per_layer_input)?$": "vocabulary",
    r"^(num|num_local|n_routed|moe_num)_experts$|^zero_expert_num$": "moe.experts",
    r"^(num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts)$": "moe.top_k",
    r"^(moe|expert|shared?)_.*(intermediate_size|ffn_hidden_size|expert_dim)$": "moe.expert_size",
    r"intermediate_size|^(ffn_hidden_size|ffn_dim|n_inner)$": "mlp_size",
    r"hidden_size|^(d_model|n_embd|mamba_d_ssm)$": "hidden_size",
    r"rank$|(embed|proj)_dim$|latent_size$": "hidden_size",
    r"key_value_heads$|^kv_n_heads$": "kv_heads",
    r"(?<!indexer_kv_)heads(_per_layer)?$|^n_head$": "heads",
    r"head_dim$|^(kv_channels|rotary_dim|mamba_d_head|query_pre_attn_scalar)$": "head_size",
}
_COUNTS = "vocabulary", "moe.experts", "moe.top_k", "heads", "kv_heads"  # the others are widths
_ALIGNMENT = 8  # of a width that follows another
_DEPTH = r"^(num_hidden_layers|n_layers?|num_layers)$"
# Layers' numbers, and counts of the first or last layers. They stay below the depth.
_LAYER_COUNTS = (
    r"^(first_k_dense_replace|num_dense_(layers|blocks)|num_kv_shared_layers|max_window_layers)$"
    r"|^(moe|loop)_layer_(start_index|index_start)$|^attn_layer_offset$"
)
_LAYER_SPANS = r"^(moe|loop)_layer_(end_index|index_end)$|^attn_layer_period$"
_LAYER_LISTS = r"_layers$|layer_ids$|_indexes$"
# The first of each pair must divide the second.
_DIVISORS = (
    ("linear_num_key_heads", "linear_num_value_heads"),
    ("swa_num_key_value_heads", "swa_num_attention_heads"),
    ("num_key_value_heads", "num_attention_heads"),
    ("o_groups", "num_attention_heads"),
    ("n_groups", "mamba_num_heads"),
    ("mamba_n_groups", "mamba_n_heads"),
)
_DERIVED = "qk_head_dim", "kv_source_layers"  # which a config works out again
# The constant factors of muP, which are tuned together with a size, first weights and a rate.
_MULTIPLIERS = (
    r"^(embedding|residual|lm_head|key|mlp|ssm|(attention|ssm)_(in|out))_multipliers?$"
    r"|^(logits_scaling|logit_scale|scale_emb)$"
)


def completed_sizes(current: Sizes, wanted: Sizes) -> dict[str, Any]:
    """Return all of a model's sizes. Those that are not wanted follow those that are."""
    sizes = {**current, **wanted}
    width = sizes["hidden_size"]
    widening = width / current["hidden_size"]
    followers = {
        "heads": max(1, round(current["heads"] * widening)),
        "mlp_size": _aligned(current["mlp_size"] * widening),
    }
    if "heads" in wanted and widening != 1:
        followers["head_size"] = max(2, width // wanted["heads"])
    elif "head_size" in wanted and widening != 1:
        followers["heads"] = max(1, width // wanted["head_size"])
    heads = wanted.get("heads", followers["heads"])
    followers["kv_heads"] = _divisor(heads, round(current["kv_heads"] * heads / current["heads"]))
    if "moe.experts" in current:
        followers["moe.top_k"] = min(current["moe.top_k"], sizes["moe.experts"])
        followers["moe.expert_size"] = _aligned(current["moe.expert_size"] * widening)
    if widening == 1:  # a width that is not aligned stays so
        followers = {key: size for key, size in followers.items() if not key.endswith("_size")}
    return sizes | followers | dict(wanted)


def resized(settings: Settings, current: Sizes, sizes: Sizes) -> Settings:
    """Return the settings of a text model that has the `current` sizes, with these instead."""
    if "moe.experts" in current and not _has_expert_size(settings):
        # Its experts are as wide as its MLPs would be, so their key is that of the MLPs.
        current = {**current, "mlp_size": current["moe.expert_size"]}
        sizes = {**sizes, "mlp_size": sizes["moe.expert_size"]}
    settings = {key: value for key, value in settings.items() if key not in _DERIVED}
    if sizes["layers"] != current["layers"]:
        settings = _with_depth(settings, current["layers"], sizes["layers"])
    settings = _scaled(settings, current, sizes)
    _fit_heads(settings)
    if "moe.experts" in sizes:
        _fit_selection_groups(settings, sizes["moe.experts"], sizes["moe.top_k"])
    _fit_rope(settings, current, sizes)
    return settings | {"tie_word_embeddings": sizes["tie_embeddings"]}


def without_multipliers(settings: Settings, head_size: int) -> Settings:
    """Return the settings with muP's factors at 1, and the usual scale of attention's scores."""
    plain: Settings = {
        key: [1.0] * len(value) if isinstance(value, list) else 1.0
        for key, value in settings.items()
        if value is not None and re.search(_MULTIPLIERS, key)
    }
    if "attention_multiplier" in settings:
        plain["attention_multiplier"] = head_size**-0.5
    return settings | plain


def _followed_size(key: str) -> str | None:
    return next((size for rule, size in _FOLLOWED_SIZES.items() if re.search(rule, key)), None)


def _has_expert_size(settings: Settings) -> bool:
    keys = (key for key, value in settings.items() if value and "share" not in key)
    return "moe.expert_size" in map(_followed_size, keys)


def _scaled(value: Any, current: Sizes, sizes: Sizes, key: str = "") -> Any:
    """Return a setting, or a mapping or list of them, in proportion to the new sizes."""
    if isinstance(value, dict):
        return {name: _scaled(item, current, sizes, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_scaled(item, current, sizes, key) for item in value]
    size = _followed_size(key)
    if size is None or size not in current or type(value) is not int or value <= 0:
        return value
    old = current[size]
    new = sizes[size]
    if old == new:
        return value
    if value == old:
        return new
    return max(1, round(value * new / old)) if size in _COUNTS else _aligned(value * new / old)


def _aligned(width: float) -> int:
    return _ALIGNMENT * max(1, round(width / _ALIGNMENT))


def _divisor(count: int, at_most: int) -> int:
    return max(n for n in range(1, max(1, at_most) + 1) if count % n == 0)


def _with_depth(settings: Settings, depth: int, layers: int) -> Settings:
    """Return the settings for another number of layers, of the same kinds in the same pattern."""
    by_layer = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list) and len(value) == depth and value != list(range(depth))
    }
    numbered = {
        key: value
        for key, value in settings.items()
        if isinstance(value, list) and key not in by_layer and re.search(_LAYER_LISTS, key)
    }
    changed = {int(n): changes for n, changes in (settings.get("per_layer_config") or {}).items()}
    kinds = [
        str([values[n] for key, values in by_layer.items() if "type" in key]) for n in range(depth)
    ]
    models = _model_layers(kinds, layers)
    new = {key: [values[n] for n in models] for key, values in by_layer.items()}
    for key, numbers in numbered.items():
        kept = [n for n, model in enumerate(models) if model in numbers]
        is_all_dense = key == "mlp_only_layers" and len(kept) == layers
        new[key] = kept[:-1] if is_all_dense else kept
    if changed:
        settings = settings | {
            "per_layer_config": {n: changed[m] for n, m in enumerate(models) if m in changed}
        }
    counts = {}
    for key, value in settings.items():
        if type(value) is not int or value <= 0:
            continue
        if re.search(_DEPTH, key):
            counts[key] = max(1, value * layers // depth)
        elif re.search(_LAYER_COUNTS, key):
            counts[key] = min(layers - 1, max(1, round(value * layers / depth)))
        elif re.search(_LAYER_SPANS, key):
            counts[key] = min(layers, value) if "period" in key else -(-value * layers // depth)
    return settings | new | counts


def _model_layers(kinds: list[str], layers: int) -> list[int]:
    """Return, for each new layer, the old one that it is modelled on.

    A deeper model repeats the pattern of the last layers. A shallower one takes the first layers,
    but gives up repeats for the kinds that it would otherwise lack.
    """
    depth = len(kinds)
    tail = kinds[depth // 2 :]
    period = next(n for n in range(1, len(tail) + 1) if tail[n:] == tail[: len(tail) - n])
    models = [n if n < depth else depth - period + (n - depth) % period for n in range(layers)]
    for first in sorted({kinds.index(kind) for kind in kinds}):
        repeats = [n for n in models if kinds.index(kinds[n]) != n]
        if first not in models and repeats:
            models.remove(repeats[-1])
            models.append(first)
    if kinds[0] not in tail and all(kinds[n] == kinds[0] for n in models):
        models[-1] = depth - 1  # or it would have only the dense layers that come first
    return models


def _fit_heads(settings: Settings) -> None:
    if settings.get("mamba_d_head"):  # its heads must make up the expanded width
        width = settings.get("mamba_d_ssm") or settings["mamba_expand"] * settings["hidden_size"]
        settings["mamba_d_head"] = _divisor(width, settings["mamba_d_head"])
        settings["mamba_n_heads"] = width // settings["mamba_d_head"]
    for divisor, count in _DIVISORS:
        if settings.get(divisor) and settings.get(count):
            settings[divisor] = _divisor(settings[count], settings[divisor])
    if settings.get("index_num_heads"):  # it takes some of the queries of one key head
        group = settings["num_attention_heads"] // settings["num_key_value_heads"]
        settings["index_num_heads"] = min(settings["index_num_heads"], group)


def _fit_selection_groups(settings: Settings, experts: int, top_k: int) -> None:
    """Let a token choose among all experts, if they no longer fill their groups."""
    keys = [key for key in ("n_group", "num_expert_group") if settings.get(key)]
    if not keys:
        return
    groups = settings[keys[0]]
    size, rest = divmod(experts, groups)
    if rest or size < 2 or size * (settings.get("topk_group") or groups) < top_k:
        settings |= dict.fromkeys([*keys, "topk_group"], 1)


def _fit_rope(settings: Settings, current: Sizes, sizes: Sizes) -> None:
    rope = dict(settings.get("rope_parameters") or {})
    if "rope_theta" not in rope:  # it has none, or one for each kind of layer
        return
    rope["rope_theta"] = sizes["rope_theta"]
    if (sections := rope.get("mrope_section")) and sizes["head_size"] != current["head_size"]:
        # Multimodal positions share a head's frequencies among time, height and width.
        frequencies = sum(sections) * sizes["head_size"] // current["head_size"]
        share, rest = divmod(frequencies, len(sections))
        rope["mrope_section"] = [share + (n < rest) for n in range(len(sections))]
    for key in ("short_factor", "long_factor"):  # LongRoPE has one for each frequency
        if factors := rope.get(key):
            count = len(factors) * sizes["head_size"] // current["head_size"]
            rope[key] = [factors[n * len(factors) // count] for n in range(count)]
    settings["rope_parameters"] = rope

"""Makes a family's default config tiny, by rules about its keys' names."""

import re

LAYERS = 4
_DEPTH = r"^(num_hidden_layers|n_layers|num_layers|depth|encoder_layers)$"
# The first that matches a key with a positive whole number gives its value.
_SIZES = {
    r"^(unpadded_|ngram_)?vocab_size": 260,
    r"token_(id|index)$": 259,
    r"^(max_position_embeddings|max_seq_len)$": 128,
    r"^(num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num)$": 2,
    r"^(num|num_local|n_routed|moe_num)_experts$": 4,
    r"^(n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace)$": 1,
    r"^num_dense_layers$": 1,
    r"(key_value|kv_n|linear_num_key|index_num)_heads$|^heads_per_ngram$|^split_ngram_parts$": 2,
    r"^index(er)?_n_heads$": 16,  # or its ReLUs would often tie tokens at 0
    r"heads$": 4,
    r"^(qk_(rope|nope)_head_dim|rotary_dim)$": 8,
    r"^mamba_d_head$": 16,
    r"head_dim$|^kv_channels$": 16,
    r"(intermediate|ffn_hidden)_(size|dim)|expert_dim$|^mlp_dim$|ffn_dim$": 32,
    r"hidden_size|^d_model$|^decoder_dim$|embed(ding)?_dim$|(out|in)(put)?_(dim|size)$": 32,
    r"^output_channels$|^patch_size$|^codebook_size$": 8,
    r"rank$|state_size$|d_state$": 8,
    r"window|chunk_size$|^index_topk$|^indexer_budget$|^index_(block|pool)_size$": 8,
    r"^index_(topk_blocks|kpool|compression|num_\w+_tokens)$": 2,
    r"^(attn_layer_period|layer_group_size|n_layers_per_attn_res_block)$": 2,
    r"^attn_layer_offset$": 1,
    r"^loop_layer_index_start$": 2,
    r"^loop_layer_index_end$": LAYERS,
    r"^moe_layer_end_index$": LAYERS - 1,
    r"^position_embedding_size$": 16,
}
# Where a default leaves the experts out, or leaves a size to each model's own config.
_IF_UNSET = {
    **dict.fromkeys(["enable_moe_block", "is_moe"], True),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["top_k_experts", "num_experts_per_tok", "indexer_compress_ratio"], 2),
    **dict.fromkeys(["n_shared_experts", "n_group", "topk_group", "indexer_kv_heads"], 1),
    **dict.fromkeys(["moe_intermediate_size", "expert_intermediate_size"], 32),
    **{"head_dim": 16, "indexer_head_dim": 16, "indexer_n_heads": 16, "indexer_budget": 8},
}
# Where the model reads more than its default config has. With the key that calls for them.
_MISSING = {
    "accept_hidden_layer": {"spatial_merge_size": 2},
    "conv_L_cache": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
    "kv_n_heads": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "mlp_layer_types": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "moe_intermediate_size": {"shared_expert_intermediate_size": 32},
    "position_id_per_seconds": {"vision_start_token_id": 259},
    "share_expert_dim": {"sliding_window": 8},
}
_SAME_AS = (  # which stay equal if they were
    ("head_dim", "qk_rope_head_dim"),
    ("num_key_value_heads", "num_attention_heads"),
    ("output_channels", "hidden_size"),
)
_DERIVED = {"qk_head_dim", "kv_source_layers", "index_layers"}
_FIXED = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 257, "initializer_range": 0.1}


def shrunk(kind):
    return kind.from_dict(_shrunk(kind().to_dict()))


def _shrunk(settings):
    settings = {key: value for key, value in settings.items() if key not in _DERIVED}
    depth = next((settings[key] for key in settings if re.search(_DEPTH, key)), None)
    by_layer = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth}
    by_layer = {k: v for k, v in by_layer.items() if v != list(range(depth))}  # layers' numbers
    if not depth and (by_layer := {k: v for k, v in settings.items() if k == "layers_block_type"}):
        depth = len(*by_layer.values())
    kept = _layers_to_keep(by_layer, depth or 0)
    small = {}
    for key, value in settings.items():
        if re.search(_DEPTH, key) and value:
            small[key] = len(kept) * value // depth
        elif key in by_layer:
            small[key] = [_value(key.removesuffix("_per_layer"), value[n]) for n in kept]
        elif re.search("_layers$|layer_ids$|_indexes$", key) and isinstance(value, list):
            small[key] = [new for new, old in enumerate(kept) if old in value]
        elif key == "per_layer_config" and value:
            own = {int(number): changes for number, changes in value.items()}
            small[key] = {new: _shrunk(own[old]) for new, old in enumerate(kept) if old in own}
        elif key.endswith("config") and isinstance(value, dict):
            small[key] = _shrunk(value)
        else:
            small[key] = _value(key, value)
    for key in _MISSING.keys() & small.keys():
        small |= {name: value for name, value in _MISSING[key].items() if small.get(name) is None}
    if set(small.get("layer_types") or ()) == {"linear_attention"}:  # a hybrid's cache needs both
        small["layer_types"][-1] = "full_attention"
    for key, other in _SAME_AS:
        if settings.get(key) and settings[key] == settings.get(other):
            small[key] = small[other]
    return _with_rope(small)


def _layers_to_keep(by_layer, depth):
    """The first of each kind and the last, and then others."""
    kinds = [[str(own[n]) for own in by_layer.values()] for n in range(depth)]
    firsts = {kinds.index(kind) for kind in kinds} | {depth - 1}
    others = [number for number in range(depth) if number not in firsts]
    return sorted([*firsts, *others[: max(0, LAYERS - len(firsts))]])


def _value(key, value):
    if key in _FIXED:
        return _FIXED[key]
    if key in _IF_UNSET and not value:
        return _IF_UNSET[key]
    if isinstance(value, list) and re.search("intermediate_size", key):
        return [_value(key, each) for each in value]
    if isinstance(value, float) and re.search("dropout|pdrop|jitter", key):
        return 0.0
    if type(value) is int and value > 0:
        size = next((size for rule, size in _SIZES.items() if re.search(rule, key)), value)
        return (
            size if re.search("token_|head_dim|experts$|index.*_n_heads", key) else min(size, value)
        )
    return value


def _with_rope(settings):
    """Multimodal rotary positions share a head's frequencies among time, height and width."""
    rope = settings.get("rope_parameters")
    if rope and "rope_theta" in rope and "vocab_size" in settings:
        head = settings.get("head_dim", 8)
        rotated = settings.get("qk_rope_head_dim") or head * rope.get("partial_rotary_factor", 1)
        third, rest = divmod(int(rotated) // 2, 3)
        settings["rope_parameters"] = rope | {"mrope_section": [third, third, third + rest]}
    return settings

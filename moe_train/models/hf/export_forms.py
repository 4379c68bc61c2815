"""The class of transformers' own, if there is one, that computes what one of our models does."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from moe_train.config.routing import MoEConfig
from moe_train.errors import first_that_holds
from moe_train.models.transformer.routed_lm import RoutedConfig

_COMMON = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps"),
    *("rope_parameters", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)


class Form(NamedTuple):
    config: PreTrainedConfig
    converted_from: MoEConfig | None = None
    obstacle: str | None = None  # what no stock class can express. The model then stays ours

    def tensor(self, read: Callable[[str], Tensor], name: str, shape: torch.Size) -> Tensor:
        """One of this form's, from those of the trained model."""
        if (moe := self.converted_from) is None:
            return read(name)
        if ".shared_expert" in name and (not moe.shared_experts or "shared_expert_gate" in name):
            return torch.zeros(shape)
        if ".shared_expert." in name:  # Qwen2-MoE's, whose gate of zeros halves it
            return read(name.replace("_expert.", "_experts.")) * (1 + ("down_proj" in name))
        if name.endswith(".experts.down_proj") and moe.router == "softmax":
            return read(name) * moe.scale
        return read(name.replace("e_score_correction", "selection"))


def stock_form(ours: RoutedConfig, biased: bool) -> Form:
    """`biased` says whether the routers' selection bias is in use."""
    moe = MoEConfig.model_validate(ours.moe or {"experts": 0})
    routed = moe.routed_blocks(ours.num_hidden_layers)
    dense = [block for block in range(ours.num_hidden_layers) if block not in routed]
    if ours.events:
        return Form(ours, obstacle="columns of events")
    if ours.objective != "causal":
        return Form(ours, obstacle=f"the {ours.objective} objective")
    if (ours.connections or {}).get("kind") == "layers":
        return Form(ours, obstacle="connections between layers")
    if routed and (obstacle := _obstacle(ours, moe, dense, biased)):
        return Form(ours, obstacle=obstacle)
    kind, settings = _stock_settings(ours, moe, dense) if routed else ("qwen3", {})
    common = {key: getattr(ours, key) for key in _COMMON}
    return Form(AutoConfig.for_model(kind, **copy.deepcopy(common | settings)), moe)


def _obstacle(ours: RoutedConfig, moe: MoEConfig, dense: list[int], biased: bool) -> str | None:
    softmax, sliding = moe.router == "softmax", "sliding_attention" in ours.layer_types
    obstacles = {
        "paths": (ours.paths or {}).get("enabled"),
        "expert groups": moe.groups,
        f"the experts {moe.expert}": moe.expert != "swiglu",
        f"the {moe.router} router": moe.router not in ("softmax", "sigmoid"),
        "softmax routing with a selection bias": softmax and biased,
        "softmax routing within groups": softmax and moe.selection_groups > 1,
        "softmax routing with shared experts and norms on queries and keys": (
            softmax and moe.shared_experts and ours.qk_norm
        ),
        "sigmoid routing with dense layers after routed ones": (
            not softmax and dense != list(range(len(dense)))
        ),
        "sigmoid routing among single experts": (
            not softmax and moe.experts < 2 * moe.selection_groups
        ),
        "this routing with a bias on the attention's output": (
            ours.attention_bias and ours.output_bias and not (softmax and ours.qk_norm)
        ),
        "this routing with a sliding window": sliding and not _is_mixtral(ours, moe, dense),
    }
    return first_that_holds(obstacles)


def _is_mixtral(ours: RoutedConfig, moe: MoEConfig, dense: list[int]) -> bool:
    extras = dense or moe.shared_experts or ours.qk_norm or ours.attention_bias
    plain = moe.router == "softmax" and moe.normalize and moe.top_k > 1
    return plain and not extras and len(set(ours.layer_types)) == 1


def _stock_settings(
    ours: RoutedConfig, moe: MoEConfig, dense: list[int]
) -> tuple[str, dict[str, Any]]:
    if _is_mixtral(ours, moe, dense):
        sliding = "sliding_attention" in ours.layer_types
        return "mixtral", {
            "intermediate_size": moe.expert_size,
            "num_local_experts": moe.experts,
            "num_experts_per_tok": moe.top_k,
            "sliding_window": ours.sliding_window if sliding else None,
        }
    settings: dict[str, Any] = {
        "moe_intermediate_size": moe.expert_size,
        "num_experts_per_tok": moe.top_k,
        "norm_topk_prob": moe.normalize and moe.top_k > 1,
    }
    # Serving engines expect these classes to have a shared expert, so they get one of zeros.
    shared = max(1, moe.shared_experts)
    if moe.router == "sigmoid":
        return "glm4_moe", settings | {
            "n_routed_experts": moe.experts,
            "n_shared_experts": shared,
            "routed_scaling_factor": moe.scale,
            "n_group": moe.selection_groups,
            "topk_group": moe.top_groups,
            "first_k_dense_replace": len(dense),
            "use_qk_norm": ours.qk_norm,
            "attention_bias": ours.attention_bias,
            "rope_parameters": ours.rope_parameters | {"partial_rotary_factor": 1.0},
            "partial_rotary_factor": 1.0,
            "num_mtp_layers": 0,
        }
    settings |= {"num_experts": moe.experts, "mlp_only_layers": dense}
    if ours.qk_norm:
        return "qwen3_moe", settings | {"attention_bias": ours.attention_bias}
    return "qwen2_moe", settings | {
        "shared_expert_intermediate_size": shared * moe.expert_size,
        "qkv_bias": ours.attention_bias,
    }

"""Finds the class of transformers', if there is one, that computes what a trained model does."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from moe_train.config.routing import MoEConfig
from moe_train.errors import first_that_holds
from moe_train.models.mtp.heads import head_counts, set_head_counts
from moe_train.models.transformer.routed_lm import RoutedConfig

_COMMON = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps"),
    *("rope_parameters", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)


# Our names for the parts that another family names differently.
_OUR_NAMES = {
    "e_score_correction": "selection",
    ".shared_expert.": ".shared_experts.",
    "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe": "mlp",
    "shared_mlp.output_linear": "mlp.shared_experts.down_proj",
}
# llama.cpp takes sigmoid(x) as silu(x) / x, which is NaN at 0. This is fp16's smallest number.
_ALMOST_ZERO = 2.0**-24

Read = Callable[[str], Tensor]


class ExportForm(NamedTuple):
    """The config that a model is exported with, and how its tensors change to fit that."""

    config: PreTrainedConfig
    trained: PreTrainedConfig  # the config that it was trained with
    obstacle: str | None = None  # what transformers cannot express. The model then stays ours

    def keeps(self, shape: torch.Size) -> bool:
        """Return whether every weight of that shape is sure to be exported as it was trained."""
        is_pretrained_stack = len(shape) == 3 and not isinstance(self.trained, RoutedConfig)
        return is_pretrained_stack or self.config is self.trained

    def tensor(self, read: Read, name: str, shape: torch.Size) -> Tensor:
        """Return one of the export's tensors, made from those that `read` gives."""
        trained = self.trained
        if self.config is trained:
            return read(name)
        converted = isinstance(trained, RoutedConfig)
        if name in ("lm_head.weight", "model.embed_tokens.weight"):
            matrix = read("model.embed_tokens.weight" if trained.tie_word_embeddings else name)
            # Another class would predict our padding.
            return matrix[: shape[0]] if converted else matrix
        if self.config.model_type == "qwen2_moe":
            biased = trained.attention_bias if converted else trained.qkv_bias
            if name.endswith(".bias") and not biased:
                return torch.zeros(shape)
            if "shared_expert_gate" in name and (converted or not read(name).any()):
                return torch.full(shape, _ALMOST_ZERO)
        return _converted(read, _moe_of(trained), name, shape) if converted else read(name)


def _converted(read: Read, moe: MoEConfig, name: str, shape: torch.Size) -> Tensor:
    """Return a tensor of a transformers family, made from those of one of our models."""
    ours = name
    for their_part, our_part in _OUR_NAMES.items():
        ours = ours.replace(their_part, our_part)
    if ".shared_expert" in name and not moe.shared_experts:
        return torch.zeros(shape)
    if ".shared_expert.down_proj" in name:  # Qwen2-MoE's, whose gate halves it
        return read(ours) * 2
    if (joined := "shared_mlp.input_linear") in name:
        halves = (f"mlp.shared_experts.{half}_proj" for half in ("gate", "up"))
        return torch.cat([read(name.replace(joined, half)) for half in halves])
    if name.endswith(".experts.down_proj") and moe.router == "softmax":
        return read(ours) * moe.scale
    return read(ours)


def _moe_of(ours: RoutedConfig) -> MoEConfig:
    return MoEConfig.model_validate(ours.moe or {"experts": 0})


def portable_form(config: PreTrainedConfig, trained: PreTrainedConfig) -> ExportForm:
    """Give a config the settings that serving engines assume of its family. No logit changes."""
    family = config.model_type
    changes: dict[str, Any] = {}
    if family in ("glm4_moe", "qwen2_moe"):  # vLLM never ties the one's head, llama.cpp the other's
        changes["tie_word_embeddings"] = False
    if family == "qwen2_moe":  # vLLM always reads these biases
        changes["qkv_bias"] = True
    if family == "deepseek_v3":  # transformers needs no telling, but the engines default to V2's
        changes |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if family in ("glm4_moe", "deepseek_v3"):
        changes["num_mtp_layers"] = 0  # transformers drops their weights on loading
        if config.topk_group == config.n_group:  # which limits nothing, and llama.cpp refuses
            changes |= {"n_group": 1, "topk_group": 1}
    if changes:
        config = copy.deepcopy(config)
        config.update(changes)
    return ExportForm(config, trained)


def transformers_form(ours: RoutedConfig, biased: bool) -> ExportForm:
    """Return the form of one of our models. `biased` says whether it uses a selection bias."""
    moe = _moe_of(ours)
    routed = moe.routed_blocks(ours.num_hidden_layers)
    dense = [block for block in range(ours.num_hidden_layers) if block not in routed]
    if ours.objective != "causal":
        return ExportForm(ours, ours, f"the {ours.objective} objective")
    if (ours.connections or {}).get("kind") == "layers":
        return ExportForm(ours, ours, "connections between layers")
    if routed and (obstacle := _obstacle(ours, moe, dense, biased)):
        return ExportForm(ours, ours, obstacle)
    kind, settings = _family_settings(ours, moe, dense) if routed else ("qwen3", {})
    common = {key: getattr(ours, key) for key in _COMMON}
    config = AutoConfig.for_model(kind, **copy.deepcopy(common | settings))
    set_head_counts(config, head_counts(ours))
    return portable_form(config, ours)


def _obstacle(ours: RoutedConfig, moe: MoEConfig, dense: list[int], biased: bool) -> str | None:
    """Return what the model has that no family of transformers can express, if anything."""
    softmax = moe.router == "softmax"
    sliding = "sliding_attention" in ours.layer_types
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
    return _is_mixtral_but_for_sharing(ours, moe, dense) and not moe.shared_experts


def _is_mixtral_but_for_sharing(ours: RoutedConfig, moe: MoEConfig, dense: list[int]) -> bool:
    extras = dense or ours.qk_norm or ours.attention_bias
    plain = moe.router == "softmax" and moe.normalize and moe.top_k > 1
    return plain and not extras and len(set(ours.layer_types)) == 1


def _family_settings(
    ours: RoutedConfig, moe: MoEConfig, dense: list[int]
) -> tuple[str, dict[str, Any]]:
    """Return the family that expresses a model with experts, and its settings for them."""
    settings: dict[str, Any] = {
        "intermediate_size": moe.expert_size,
        "num_local_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
    }
    if _is_mixtral(ours, moe, dense):
        sliding = "sliding_attention" in ours.layer_types
        return "mixtral", settings | {"sliding_window": ours.sliding_window if sliding else None}
    # Qwen2-MoE could express this too, but llama.cpp never normalises that family's weights.
    if _is_mixtral_but_for_sharing(ours, moe, dense):
        return "granitemoeshared", settings | {
            "shared_intermediate_size": moe.shared_experts * moe.expert_size,
            "attention_multiplier": ours.head_dim**-0.5,
        }
    settings = {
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
        }
    settings |= {"num_experts": moe.experts, "mlp_only_layers": dense}
    if ours.qk_norm:
        return "qwen3_moe", settings | {"attention_bias": ours.attention_bias}
    return "qwen2_moe", settings | {"shared_expert_intermediate_size": shared * moe.expert_size}

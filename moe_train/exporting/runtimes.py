"""Which runtimes compute an export's logits, and why the others do not.

Each one's code for a family assumes what that family's published models have in common.
benchmarks/export_runtimes.py tests these rules, except vLLM's, which come from its source.
"""

from transformers import PreTrainedConfig

from moe_train.errors import first_that_holds
from moe_train.models.hf.export_forms import Form

_OUR_FORMS = {"qwen3", "qwen3_moe", "qwen2_moe", "mixtral", "granitemoeshared", "glm4_moe"}
_FINE_TUNED = {"llama", "mistral", "qwen2", "granitemoe", "deepseek_v3", "gpt_oss"}
_CHECKED = {
    "transformers 4.57": _OUR_FORMS | _FINE_TUNED | {"olmoe", "olmo3", "gemma3_text"},
    "vLLM": _OUR_FORMS,
    "llama.cpp": _OUR_FORMS | _FINE_TUNED,
}
_UNKNOWN_TOKENIZER = ", but its converter may not know the tokenizer: see docs/export.md"
_WIDE_HEADS = "it needs this family's heads to add up to the hidden size"
_OUTPUT_BIAS = "it has no bias on this family's attention output"


def verdicts(form: Form, own_tokenizer: bool) -> dict[str, str]:
    """By runtime. `own_tokenizer` says that no pretrained model brought it."""
    found = {"transformers 5": "yes, after `import moe_train.auto`" if form.obstacle else "yes"}
    is_known = not own_tokenizer and form.config.model_type != "glm4_moe"
    caveats = {"vLLM": ", going by its source", "llama.cpp": "" if is_known else _UNKNOWN_TOKENIZER}
    return found | {
        runtime: verdict(runtime, form, caveats.get(runtime, "")) for runtime in _CHECKED
    }


def verdict(runtime: str, form: Form, caveat: str = "") -> str:
    if fault := obstacle(runtime, form):
        return f"no: {fault}"
    return f"yes{caveat}" if _is_checked(runtime, form) else "not checked for this family"


def _is_checked(runtime: str, form: Form) -> bool:
    return form.config.model_type in _CHECKED[runtime]


def obstacle(runtime: str, form: Form) -> str | None:
    """Why that runtime is known not to compute the model."""
    if form.obstacle:
        return f"it has no model with {form.obstacle}"
    rules = {"transformers 4.57": _transformers_4, "vLLM": _vllm, "llama.cpp": _llama_cpp}
    return first_that_holds(rules[runtime](form.config)) if _is_checked(runtime, form) else None


def _transformers_4(config: PreTrainedConfig) -> dict[str, object]:
    return {_WIDE_HEADS: _has_wide_heads(config)}


def _vllm(config: PreTrainedConfig) -> dict[str, object]:
    return {_WIDE_HEADS: _has_wide_heads(config), _OUTPUT_BIAS: _has_output_bias(config)}


def _llama_cpp(config: PreTrainedConfig) -> dict[str, object]:
    family, window = config.model_type, getattr(config, "sliding_window", None)
    qwen_moe, scaling = family in ("qwen2_moe", "qwen3_moe"), config.rope_parameters
    rope, mscales = scaling["rope_type"], (scaling.get("mscale"), scaling.get("mscale_all_dim"))
    is_llama = family in ("llama", "mistral", "mixtral")
    return {
        _WIDE_HEADS: _has_wide_heads(config),
        _OUTPUT_BIAS: _has_output_bias(config),
        "it has no dense layers in this family": (
            qwen_moe and (config.mlp_only_layers or config.decoder_sparse_step > 1)
        ),
        "it would normalise the routing weights, and give wrong logits without an error": (
            family == "qwen3_moe" and not config.norm_topk_prob
        ),
        "it would not normalise the routing weights, and give wrong logits without an error": (
            family == "qwen2_moe" and config.norm_topk_prob
        ),
        f"it has no {rope} RoPE scaling in this family, and may silently give wrong logits": (
            rope not in ("default", "linear", "yarn") and not (rope == "llama3" and is_llama)
        ),
        "it would take RoPE's original length to be 8192, and give wrong logits": (
            rope == "llama3" and scaling["original_max_position_embeddings"] != 8192
        ),
        "it would take YaRN's mscale and mscale_all_dim to be 1, and give wrong logits": (
            rope == "yarn" and family == "deepseek_v3" and mscales != (1, 1)
        ),
        f"it would ignore the sliding window, and give wrong logits after {window} tokens": (
            window and window < config.max_position_embeddings and family != "gpt_oss"
        ),
    }


def _has_wide_heads(config: PreTrainedConfig) -> bool:
    """In a family whose `head_dim` only transformers 5 reads."""
    head = getattr(config, "head_dim", None)
    differs = head and head * config.num_attention_heads != config.hidden_size
    return bool(differs) and config.model_type in ("qwen2_moe", "granitemoeshared")


def _has_output_bias(config: PreTrainedConfig) -> bool:
    return config.model_type in ("qwen3", "qwen3_moe") and config.attention_bias

"""Which runtimes compute an export's logits, and why the others do not.

Each one's code for a family assumes what that family's published models have in common.
benchmarks/export_runtimes.py tests these rules, except vLLM's, which come from its source.
"""

from transformers import PreTrainedConfig

from moe_train.errors import first_that_holds
from moe_train.loading.files.weight_files import WeightFiles
from moe_train.loading.quantized.packed import Packed
from moe_train.models.hf.export_forms import ExportForm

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


def verdicts(form: ExportForm, has_new_tokenizer: bool) -> dict[str, str]:
    """Return each runtime's verdict. A new tokenizer is one that no pretrained model brought."""
    may_be_unknown = has_new_tokenizer or form.config.model_type == "glm4_moe"
    return {
        "transformers 5": "yes, after `import moe_train.auto`" if form.obstacle else "yes",
        "transformers 4.57": verdict("transformers 4.57", form),
        "vLLM": verdict("vLLM", form, ", going by its source"),
        "llama.cpp": verdict("llama.cpp", form, _UNKNOWN_TOKENIZER if may_be_unknown else ""),
    }


def verdicts_as_published() -> dict[str, str]:
    """Return each runtime's verdict on a copy of a published model's files, with other values."""
    return dict.fromkeys(("transformers 5", *_CHECKED), "if it runs the pretrained model")


def transformers_dequantizes(weights: WeightFiles) -> bool:
    """Return whether `dequantize=True` is known to give the weights that these files stand for.

    For some others it raises, and for some it silently drops the experts' zero points or global
    scales.
    """
    if weights.method == "mxfp4":
        return True
    is_read = _is_read_compressed if weights.method == "compressed-tensors" else _is_read_fp8
    matrices = weights.packed.values()
    return not weights.foreign and all(len(each.size) == 2 and is_read(each) for each in matrices)


def _is_read_fp8(matrix: Packed) -> bool:
    height, width = matrix.size
    has_whole_blocks = not (height % matrix.rows_per_scale or width % (matrix.format.group or 1))
    return has_whole_blocks and not matrix.scales.key.endswith(".weight_scale")


def _is_read_compressed(matrix: Packed) -> bool:
    if ".experts." not in matrix.codes.key:
        return True
    format = matrix.format
    if format.codes == "e4m3":
        return not format.group
    return format.codes in ("int4", "uint8") and not format.has_zeros


def verdict(runtime: str, form: ExportForm, caveat: str = "") -> str:
    """Say whether a runtime computes the export's logits, and if not, why."""
    if fault := obstacle(runtime, form):
        return f"no: {fault}"
    return f"yes{caveat}" if _is_checked(runtime, form) else "not checked for this family"


def _is_checked(runtime: str, form: ExportForm) -> bool:
    return form.config.model_type in _CHECKED[runtime]


def obstacle(runtime: str, form: ExportForm) -> str | None:
    """Return why a runtime is known not to compute the model, if it is."""
    if form.obstacle:
        return f"it has no model with {form.obstacle}"
    rules = {"transformers 4.57": _transformers_4, "vLLM": _vllm, "llama.cpp": _llama_cpp}
    return first_that_holds(rules[runtime](form.config)) if _is_checked(runtime, form) else None


def _transformers_4(config: PreTrainedConfig) -> dict[str, object]:
    return {_WIDE_HEADS: _has_wide_heads(config)}


def _vllm(config: PreTrainedConfig) -> dict[str, object]:
    return {_WIDE_HEADS: _has_wide_heads(config), _OUTPUT_BIAS: _has_output_bias(config)}


def _llama_cpp(config: PreTrainedConfig) -> dict[str, object]:
    family = config.model_type
    window = getattr(config, "sliding_window", None)
    scaling = config.rope_parameters
    rope = scaling["rope_type"]
    mscales = scaling.get("mscale"), scaling.get("mscale_all_dim")
    is_qwen_moe = family in ("qwen2_moe", "qwen3_moe")
    is_llama = family in ("llama", "mistral", "mixtral")
    return {
        _WIDE_HEADS: _has_wide_heads(config),
        _OUTPUT_BIAS: _has_output_bias(config),
        "it has no dense layers in this family": (
            is_qwen_moe and (config.mlp_only_layers or config.decoder_sparse_step > 1)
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
    """Return whether the model needs a `head_dim` that only transformers 5 reads of its family."""
    head = getattr(config, "head_dim", None)
    differs = head and head * config.num_attention_heads != config.hidden_size
    return bool(differs) and config.model_type in ("qwen2_moe", "granitemoeshared")


def _has_output_bias(config: PreTrainedConfig) -> bool:
    return config.model_type in ("qwen3", "qwen3_moe") and config.attention_bias

"""What we need to know of some families, and transformers declares nowhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig


class Facts(NamedTuple):
    for_text: tuple[str, ...] = ()  # modules outside the text model that text passes through
    not_for_text: tuple[str, ...] = ()  # and those inside it that it does not, which stay frozen
    refusal: str | None = None  # why it cannot be trained
    # It has only eager attention, and nothing else in it depends on that being named `eager`.
    may_recompute_attention: bool = False
    needs_padding_id: bool = False  # in its config
    may_have_unstated_head: bool = False  # for MTP, in its files but not in its config


# By `model_type`.
_FAMILIES = {
    "diffusion_gemma": Facts(refusal="it is a diffusion model, not a causal LM"),
    "doge": Facts(
        refusal="transformers routes each of its tokens by other tokens' router logits, so a "
        "document sees its own future and the other documents. Only a dense Doge is causal"
    ),
    "ernie4_5_vl_moe": Facts(not_for_text=("vision_moe",)),
    "gemma3n": Facts(for_text=("embed_vision", "embed_audio")),
    "gpt_oss": Facts(may_recompute_attention=True),
    "qwen3_next": Facts(may_have_unstated_head=True),
    "step3p7": Facts(needs_padding_id=True),
}

# Types that transformers lacks, though their `architectures` name one of its classes.
SAME_MODEL_AS = {"kimi_k2": "deepseek_v3"}

# The classes of routers whose `top_k` cannot change: the first ignores it, and the config of the
# second allows no other.
FIXED_TOP_K = {"PhimoeTopKRouter", "ZayaRouter"}

# By the text model's `model_type`: transformers builds MTP heads for these, which fail when run.
WITHOUT_HEADS = {
    *("cohere2_moe", "deepseek_v4", "ergo", "ernie4_5_vl_moe_text", "gemma4_text", "glm_moe_dsa"),
}

Routed = tuple[Tensor, Tensor, Tensor]  # the logits [T, E], and the indices and weights [T, K]


def _dbrx_routes(block: Any, logits: Tensor) -> Routed:
    weights, indices = block.route_tokens_to_experts(logits)
    return logits, indices, weights


def _jetmoe_routes(block: Any, output: tuple[Any, ...]) -> Routed:
    slots_by_expert, _, weights_by_expert, _, logits = output
    indices = logits.topk(block.router.top_k).indices
    return logits, indices, weights_by_expert[slots_by_expert.argsort()].view_as(indices)


def llama4_routes(block: Any, output: tuple[Tensor, Tensor]) -> Routed:
    scores, logits = output
    indices = logits.topk(block.top_k).indices
    return logits, indices, scores.gather(1, indices)


class OlderBlock(NamedTuple):
    """Describes an MoE block that is not on transformers' experts interface."""

    holder: str  # the module that has the experts' weights
    stacks: tuple[str, ...]
    routes: Callable[[Any, Any], Routed]  # from the block and its router's output
    router: str = "softmax"
    scales_inputs: bool = False  # by the router's weights, in place of the outputs


# By class.
OLDER_BLOCKS = {
    "DbrxFFN": OlderBlock("experts", ("mlp.w1", "mlp.v1", "mlp.w2"), _dbrx_routes),
    "JetMoeMoE": OlderBlock("", ("input_linear.weight", "output_linear.weight"), _jetmoe_routes),
    "Llama4TextMoe": OlderBlock(
        "experts", ("gate_up_proj", "down_proj"), llama4_routes, "sigmoid", True
    ),
}


def facts_of(config: PreTrainedConfig) -> Facts:
    if config.model_type == "doge" and not config.is_moe:
        return Facts()
    return _FAMILIES.get(config.model_type, Facts())

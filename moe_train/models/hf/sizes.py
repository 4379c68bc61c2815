"""A transformers model's sizes, in the words of our config."""

import logging
from functools import partial
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from moe_train.errors import UserError
from moe_train.models.moe.routed_layer import block_numbers, moe_layers
from moe_train.models.rope import rope_theta

logger = logging.getLogger(__name__)


def first_size(config: Any, *keys: str, otherwise: int) -> int:
    """Return the first of these sizes that the config has, since families name them differently.

    A size that varies by layer gives its common value.
    """
    names = (config.attribute_map.get(key, key) for key in keys)
    values = (vars(config).get(name, getattr(type(config), name, None)) for name in names)
    return next((value for value in values if isinstance(value, int) and value), otherwise)


def grow_vocabulary(backbone: PreTrainedConfig, size: int) -> None:
    """Raise a smaller vocabulary to exactly this size, as peft's auto classes do a base model's."""
    text = backbone.get_text_config()
    size = max(text.vocab_size, size)
    if getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:  # Gemma 4's
        text.vocab_size_per_layer_input = size
    text.vocab_size = size


def sizes_of(model: PreTrainedModel) -> dict[str, Any]:
    """Return a model's sizes, by their keys in the `model` section."""
    config = model.config.get_text_config()
    layers = moe_layers(model)
    first = partial(first_size, config)
    width = config.hidden_size
    heads = first("num_attention_heads", otherwise=1)
    sizes = {
        "hidden_size": width,
        "layers": config.num_hidden_layers,
        "heads": heads,
        "kv_heads": first("num_key_value_heads", otherwise=heads),
        "head_size": first("head_dim", otherwise=width // heads),
        "mlp_size": first("intermediate_size", "ffn_dim", "n_inner", otherwise=4 * width),
        "tie_embeddings": (
            model.get_output_embeddings().weight is model.get_input_embeddings().weight
        ),
    }
    if theta := rope_theta(config):
        sizes["rope_theta"] = theta
    if not layers:
        if first("num_local_experts", "num_experts", "n_routed_experts", otherwise=0) > 1:
            logger.warning(
                "%s does not use transformers' experts interface, so it trains as a dense model, "
                "with no auxiliary loss or routing metrics",
                type(model).__name__,
            )
        return sizes
    blocks = block_numbers(model)
    if len({layer.config.experts for layer in layers}) > 1 or len(set(blocks)) < len(blocks):
        raise UserError(
            f"{type(model).__name__} must have one set of experts in a layer, of one size "
            "throughout"
        )
    moe = layers[0].config.model_dump(include={"experts", "top_k", "expert_size", "router"})
    return sizes | {f"moe.{key}": value for key, value in moe.items()} | {"moe.layers": blocks}

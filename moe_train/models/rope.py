"""Changes the rotary positions of a model that has been built."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from moe_train.errors import UserError


def rope_theta(config: PreTrainedConfig) -> float | None:
    """None unless it has one for all layers."""
    return (getattr(config.get_text_config(), "rope_parameters", None) or {}).get("rope_theta")


def longest_sequence(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def has_rope(model: nn.Module) -> bool:
    """Return whether it computes its positions, and so has some beyond its longest sequence."""
    return any(name.endswith("inv_freq") for name, _ in model.named_buffers())


def rope_follows_length(config: PreTrainedConfig) -> bool:
    """Return whether its RoPE changes with the longest position in a batch."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope


def check_rope(model: PreTrainedModel) -> None:
    if not (rope_theta(model.config) and _rotary_embeddings(model)):
        raise UserError(
            f"{type(model).__name__} has no single RoPE base, so a stage can neither set "
            "rope_theta nor exceed its longest sequence"
        )


def set_rope_theta(model: PreTrainedModel, theta: float) -> None:
    config = model.config.get_text_config()
    config.rope_parameters = config.rope_parameters | {"rope_theta": theta}
    for module in _rotary_embeddings(model):
        for name, fresh in type(module)(config).named_buffers():
            module.get_buffer(name).copy_(fresh)


def allow_length(model: PreTrainedModel, length: int) -> None:
    """What its exports say that it takes."""
    config = model.config.get_text_config()
    if getattr(config, "max_position_embeddings", length) < length:
        config.max_position_embeddings = length


def _rotary_embeddings(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "inv_freq" in module._buffers]

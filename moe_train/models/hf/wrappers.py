"""The text model inside a multimodal one. It keeps the wrapper's class and its tensors' names."""

from typing import Any, NoReturn

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

from moe_train.errors import UserError
from moe_train.models.hf.families import facts_of
from moe_train.patching import attach

# In a wrapper's config: True to build only what text passes through, and False to build it all.
TEXT_ONLY = "text_only"


class LeftOut(nn.Module):
    """Stands in for a part that text does not pass through, such as a vision tower."""

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "a run holds only the text model; for other inputs, use moe_train.load_model or an "
            "export"
        )


def mark_text_only(config: PreTrainedConfig) -> None:
    """Mark a multimodal model's config, unless its files were saved from the text model alone."""
    kind = type(config)
    if kind not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return
    name = MODEL_FOR_MULTIMODAL_LM_MAPPING[kind].__name__
    wraps = config.get_text_config() is not config and name in (config.architectures or [name])
    if wraps or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        setattr(config, TEXT_ONLY, True)


def is_text_only(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, TEXT_ONLY, False))


def causal_lm_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model, or the one inside it that has the output layer."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and (
            module.get_output_embeddings() in module.children()
        ):
            return module
    return model


def text_model_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the innermost model that has the token embedding."""
    embedding = model.get_input_embeddings()
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [module for module in inner if embedding in module.modules()][-1]


def leave_out_others(model: PreTrainedModel) -> None:
    """Remove all weights from a multimodal model but the text model's and the output layer's."""
    facts = facts_of(model.config)
    if model.get_output_embeddings() is None:  # it only holds its parts together
        inner = causal_lm_of(model)
        methods = "get_input_embeddings", "get_output_embeddings", "forward", "generate"
        attach(model, **{name: getattr(inner, name) for name in methods})
    kept = {text_model_of(model), model.get_output_embeddings()}
    kept |= {m for name, m in model.named_modules() if name.rpartition(".")[2] in facts.for_text}
    _prune(model, kept)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in facts.not_for_text:
            module.requires_grad_(False).is_idle = True


def _prune(module: nn.Module, kept: set[nn.Module]) -> None:
    if module in kept:
        return
    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        setattr(module, name, None)
    for name, child in list(module.named_children()):
        if not kept.isdisjoint(child.modules()):
            _prune(child, kept)
        elif [*child.parameters(), *child.buffers()]:
            setattr(module, name, LeftOut())

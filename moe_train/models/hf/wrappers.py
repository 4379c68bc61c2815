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

# In a wrapper's config: True to build only what text passes through, and False to build it all.
TEXT_ONLY = "text_only"


class LeftOut(nn.Module):
    """In place of a part that text does not pass through, such as a vision tower."""

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "a run holds only the text model; for other inputs, use moe_train.load_model or an "
            "export"
        )


def mark_text_only(config: PreTrainedConfig) -> None:
    """If it is a wrapper's, and its files were not saved from the text model alone."""
    kind = type(config)
    if kind in MODEL_FOR_MULTIMODAL_LM_MAPPING and config.get_text_config() is not config:
        name = MODEL_FOR_MULTIMODAL_LM_MAPPING[kind].__name__
        if name in (config.architectures or [name]) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
            setattr(config, TEXT_ONLY, True)


def is_text_only(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, TEXT_ONLY, False))


def causal_lm_of(model: PreTrainedModel) -> PreTrainedModel:
    """The model, or the one inside it that has the output layer."""
    model = model.get_submodule(facts_of(model.config).root)
    head = model.get_output_embeddings()
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return next((module for module in inner if head in module.children()), model)


def _text_model_of(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that has the token embedding."""
    embedding = model.get_input_embeddings()
    inner = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [module for module in inner if embedding in module.modules()][-1]


def leave_out_others(model: PreTrainedModel) -> None:
    """All but the text model and the output layer."""
    facts = facts_of(model.config)
    if facts.root:
        for name in ("get_input_embeddings", "get_output_embeddings", "forward", "generate"):
            setattr(model, name, getattr(model.get_submodule(facts.root), name))
    kept = {_text_model_of(model), model.get_output_embeddings()}
    kept |= {m for name, m in model.named_modules() if name.rpartition(".")[2] in facts.for_text}
    _prune(model, kept)
    for module in list(model.modules()):
        for name in set(facts.not_for_text) & module._modules.keys():
            setattr(module, name, LeftOut())


def _prune(module: nn.Module, kept: set[nn.Module]) -> None:
    if module in kept:
        return
    module._parameters.update(dict.fromkeys(module._parameters))
    module._buffers.update(dict.fromkeys(module._buffers))
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, LeftOut())
        else:
            _prune(child, kept)

"""The settings of a run that its `model.pretrained` decides."""

from typing import Any

from moe_train.config.imposed import FixedSettings, fixed_by
from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.config.tree import flatten
from moe_train.errors import UserError
from moe_train.loading.inherited_adapters import (
    adapter_settings,
)
from moe_train.loading.mtp_heads import own_heads
from moe_train.loading.peft_source import PeftSource
from moe_train.loading.source import ModelSource
from moe_train.loading.upcycling import upcycles, upcycling_settings
from moe_train.loading.views import extension_view
from moe_train.models.architectures import architecture_of
from moe_train.models.components import dissect
from moe_train.models.hf.families import facts_of
from moe_train.models.hf.sizes import sizes_of
from moe_train.models.moe.routed_layer import moe_layers

_OF_OUR_LAYERS = "model.moe.", "model.paths.", "model.reinit_fraction"


def pretrained_settings(source: ModelSource, config: Config) -> FixedSettings:
    """Return the settings that `model.pretrained` decides, each with where it came from."""
    if architecture_of(source.config).is_ours:
        raise UserError(
            f"{config.model.pretrained} is an export that has no class in transformers; start from "
            "its run instead, with run.init_from"
        )
    if reason := facts_of(source.config).refusal:
        raise UserError(f"{config.model.pretrained} cannot be trained: {reason}")
    settings = {f"model.{key}": size for key, size in sizes_of(source.outline).items()}
    if view := extension_view(config):
        view.check_base(source, config)
    elif upcycles(source, config):
        settings |= upcycling_settings(config)
    if not upcycles(source, config):
        _refuse_routing_keys(source, config, settings)
        settings |= _tuning_settings(source, config)
        if config.trains_inherited_heads:
            settings["model.mtp"] = own_heads(source)
    return fixed_by(source.name, settings)


def _refuse_routing_keys(source: ModelSource, config: Config, sizes: dict[str, Any]) -> None:
    """Refuse the settings that only our own layers could follow."""
    defaults = flatten(ModelConfig().model_dump(mode="json"), "model.")
    for key, value in flatten(config.model.given(), "model.").items():
        is_neutral = key in sizes or value in (defaults.get(key), 0, None)
        if key.startswith(_OF_OUR_LAYERS) and not is_neutral:
            if moe_layers(source.outline):
                reason = "keeps its own routers and experts"
            else:
                reason = "is dense; give model.moe.experts to upcycle it"
            raise UserError(f"{key} cannot apply, since {source.name} {reason}")


def _tuning_settings(source: ModelSource, config: Config) -> dict[str, Any]:
    """Return the settings that train further what a peft adapter has trained."""
    train = config.train
    has_other_method = train.freeze or train.trains_some_experts
    lora = {} if has_other_method else adapter_settings(source, train.lora)
    settings = {f"train.lora.{key}": value for key, value in lora.items()}
    if lora and isinstance(source, PeftSource) and not train.is_given("unfreeze"):
        components = dissect(source.outline).components
        frozen = {kind for name, kind in components.items() if name not in source.replaced}
        settings["train.unfreeze"] = sorted(set(components.values()) - frozen)
    return settings

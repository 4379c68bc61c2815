"""The language model: Qwen3's blocks, with a routed layer in place of their MLPs."""

from typing import Any

from huggingface_hub.dataclasses import strict
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3PreTrainedModel,
    initialization,
)

from moe_train.config.connections import ConnectionsConfig
from moe_train.config.routing import MoEConfig, PathsConfig
from moe_train.models.connections.layers import ConnectedAttention, ConnectedBlock, ConnectedModel
from moe_train.models.moe.layer import Experts, MoELayer
from moe_train.models.moe.path_layer import PathLayer
from moe_train.models.transformer.block import RoutedBlock, RoutedModel
from moe_train.models.transformer.fused import FusedAttention, FusedRMSNorm, NoNorm
from moe_train.routing.connections import LayerMixer
from moe_train.routing.router import Router

# They add no state, so a module can change its class and keep its parameters and their names.
_SUBCLASSES = {kind.__base__: kind for kind in (RoutedBlock, FusedAttention, FusedRMSNorm)}


@strict
class RoutedConfig(Qwen3Config):
    model_type = "moe_train"

    moe: dict[str, Any] | None = None  # the `model.moe` section
    paths: dict[str, Any] | None = None  # the `model.paths` section
    connections: dict[str, Any] | None = None  # the `model.connections` section
    objective: str = "causal"
    bits: bool = False  # whether its tokens are bits and their runs
    events: dict[str, Any] | None = None  # for an event table, its `Schema`
    # How an upcycled model's attention may differ from Qwen3's.
    qk_norm: bool = True
    output_bias: bool = True  # whether `attention_bias` goes for the output projection too


class RoutedForCausalLM(Qwen3ForCausalLM):
    config: RoutedConfig

    def __init__(self, config: RoutedConfig) -> None:
        Qwen3PreTrainedModel.__init__(self, config)
        connections = ConnectionsConfig.model_validate(config.connections or {})
        self.model = (ConnectedModel if connections.kind == "layers" else RoutedModel)(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
        for module in self.modules():
            module.__class__ = _SUBCLASSES.get(type(module), type(module))
        for attention in (block.self_attn for block in self.model.layers):
            if not config.qk_norm:
                attention.q_norm, attention.k_norm = NoNorm(), NoNorm()
            if not config.output_bias:
                attention.o_proj.bias = None
        moe = MoEConfig.model_validate(config.moe or {"experts": 0})
        paths = PathsConfig.model_validate(config.paths or {})
        for block in moe.routed_blocks(config.num_hidden_layers):
            layer = (
                PathLayer(block, config.hidden_size, moe, paths, config.initializer_range)
                if paths.enabled
                else MoELayer(block, config.hidden_size, moe)
            )
            self.model.layers[block].mlp = layer
            layer.apply(self._init_weights)
        if connections.kind == "layers":
            self._connect_layers(connections)

    def _connect_layers(self, settings: ConnectionsConfig) -> None:
        config = self.config
        heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        widths = [*(heads if settings.mixing == "head" else [1, 1, 1]), 1]
        for number, block in enumerate(self.model.layers):
            block.__class__, block.self_attn.__class__ = ConnectedBlock, ConnectedAttention
            block.mixer = LayerMixer(number, config.hidden_size, settings.mixer_size, widths)
            block.mixer.apply(self._init_weights)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LayerMixer):
            for name, values in module.initial_values().items():
                initialization.copy_(module.get_parameter(name), values)
        if isinstance(module, Router | Experts):
            for name, parameter in module.named_parameters(recurse=False):
                if isinstance(module, Experts) or name == "weight":
                    initialization.normal_(parameter, std=self.config.initializer_range)


def register_auto_classes() -> None:
    AutoConfig.register(RoutedConfig.model_type, RoutedConfig, exist_ok=True)
    AutoModelForCausalLM.register(RoutedConfig, RoutedForCausalLM, exist_ok=True)


def special_input(config: PreTrainedConfig) -> str | None:
    """None for a causal model of text."""
    if not isinstance(config, RoutedConfig):
        return None
    if config.events or config.bits:
        return f"this is a model of {'events' if config.events else 'bits'}"
    return None if config.objective == "causal" else f"this model's objective is {config.objective}"

"""The language model: Qwen3's blocks, with a routed layer in place of their MLPs."""

from typing import Any

from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM, initialization

from moe_train.config.routing import MoEConfig, PathsConfig
from moe_train.models.block import RoutedBlock, RoutedModel
from moe_train.models.fused import FusedAttention, FusedRMSNorm
from moe_train.models.moe_layer import Experts, MoELayer
from moe_train.models.path_layer import PathLayer
from moe_train.records import Batch
from moe_train.routing.router import Router

# They add no state, so a module can change its class and keep its parameters and their names.
_SUBCLASSES = {
    kind.__base__: kind for kind in (RoutedModel, RoutedBlock, FusedAttention, FusedRMSNorm)
}


@strict
class RoutedConfig(Qwen3Config):
    model_type = "moe_train"

    moe: dict[str, Any] | None = None  # the `model.moe` section
    paths: dict[str, Any] | None = None  # the `model.paths` section


class RoutedForCausalLM(Qwen3ForCausalLM):
    config: RoutedConfig

    def __init__(self, config: RoutedConfig) -> None:
        super().__init__(config)
        for module in self.modules():
            module.__class__ = _SUBCLASSES.get(type(module), type(module))
        moe = MoEConfig.model_validate(config.moe or {"experts": 0})
        paths = PathsConfig.model_validate(config.paths or {})
        for block in range(moe.dense_layers, config.num_hidden_layers) if moe.experts else ():
            layer = (
                PathLayer(block, config.hidden_size, moe, paths, config.initializer_range)
                if paths.enabled
                else MoELayer(block, config.hidden_size, moe)
            )
            self.model.layers[block].mlp = layer
            layer.apply(self._init_weights)

    def hidden_states(self, batch: Batch) -> Tensor:
        """The last layer's output for packed rows, [R, L, d]."""
        ids, positions = batch.input_ids, batch.position_ids
        if "flash" in self.config._attn_implementation:
            # transformers looks for packed documents there only in a batch of one row.
            ids, positions = ids.reshape(1, -1), positions.reshape(1, -1)
        # Positions that restart keep documents apart only with no attention mask and no cache.
        output = self.model(input_ids=ids, position_ids=positions, use_cache=False, packed=True)
        hidden: Tensor = output.last_hidden_state.view(*batch.input_ids.shape, -1)
        return hidden

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router | Experts):
            for name, parameter in module.named_parameters(recurse=False):
                if isinstance(module, Experts) or name == "weight":
                    initialization.normal_(parameter, std=self.config.initializer_range)

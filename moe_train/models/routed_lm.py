"""The language model: Qwen3's blocks, with a routed layer in place of their MLPs."""

from typing import Any

from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM, initialization

from moe_train.config.model import MoEConfig
from moe_train.models.fused import fuse
from moe_train.models.moe_layer import Experts, MoELayer
from moe_train.records import Batch
from moe_train.routing.routers import Router


@strict
class RoutedConfig(Qwen3Config):
    model_type = "moe_train"

    moe: dict[str, Any] | None = None  # the `model.moe` section


class RoutedForCausalLM(Qwen3ForCausalLM):
    config: RoutedConfig

    def __init__(self, config: RoutedConfig) -> None:
        super().__init__(config)
        fuse(self)
        moe = MoEConfig.model_validate(config.moe or {"experts": 0})
        if moe.experts:
            for block in range(moe.dense_layers, config.num_hidden_layers):
                layer = MoELayer(block, config.hidden_size, moe)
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
            for parameter in module.parameters(recurse=False):
                initialization.normal_(parameter, std=self.config.initializer_range)

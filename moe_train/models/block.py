"""Qwen3's layer loop and block, which also tell a routed layer about its tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3Model

from moe_train.models.moe_layer import MoELayer
from moe_train.routing.context import Tokens


class RoutedModel(Qwen3Model):
    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        # As an argument, so that a recomputed block sees the ids of its own forward pass.
        return super().forward(input_ids, *args, token_ids=input_ids, **kwargs)


class RoutedBlock(Qwen3DecoderLayer):
    def forward(
        self, hidden_states: Tensor, token_ids: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        mixed, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        stream: Tensor = hidden_states + mixed
        norm = self.post_attention_layernorm
        if not isinstance(self.mlp, MoELayer):
            added: Tensor = self.mlp(norm(stream))
        elif self.mlp.context is not None:
            added = self.mlp(stream, norm, self.mlp.context.tokens)
        else:
            positions = kwargs["position_ids"].expand(stream.shape[:2])
            ids = torch.full_like(positions, -1) if token_ids is None else token_ids
            tokens = Tokens.of(ids, positions, torch.ones_like(ids, dtype=torch.bool))
            added = self.mlp(stream, norm, tokens)
        return stream + added

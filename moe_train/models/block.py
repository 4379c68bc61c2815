"""Qwen3's layer loop and block, which also tell a routed layer about its tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3Model

from moe_train.models.moe_layer import MoELayer
from moe_train.routing.context import Tokens


class RoutedModel(Qwen3Model):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        *,
        valid: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """`valid` marks what is not padding in packed rows, which can have no attention mask."""
        return self.run_layers(input_ids, valid, attention_mask=attention_mask, **kwargs)

    def run_layers(self, input_ids: Tensor | None, valid: Tensor | None, **kwargs: Any) -> Any:
        # As an argument, so that a recomputed block sees the ids of its own forward pass.
        return super().forward(input_ids, token_ids=input_ids, **kwargs)


class RoutedBlock(Qwen3DecoderLayer):
    def forward(
        self, hidden_states: Tensor, token_ids: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        mixed, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        needed = isinstance(self.mlp, MoELayer) and self.mlp.context is None
        tokens = tokens_in(hidden_states, token_ids, kwargs["position_ids"]) if needed else None
        return self.feed_forward(hidden_states + mixed, tokens)

    def feed_forward(self, stream: Tensor, tokens: Tokens | None) -> Tensor:
        """A routing context's tokens go before those given."""
        norm, mlp = self.post_attention_layernorm, self.mlp
        if not isinstance(mlp, MoELayer):
            added: Tensor = mlp(norm(stream))
        else:
            added = mlp(stream, norm, tokens if mlp.context is None else mlp.context.tokens)
        return stream + added


def tokens_in(
    stream: Tensor, ids: Tensor | None, positions: Tensor, valid: Tensor | None = None
) -> Tokens:
    positions = positions.expand(stream.shape[:2])
    ids = torch.full_like(positions, -1) if ids is None else ids
    return Tokens.of(
        ids,
        positions,
        torch.ones_like(ids, dtype=torch.bool) if valid is None else valid.view_as(ids),
    )

"""Qwen3's layer loop and block, which also tell a routed layer about its tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3Model

from moe_train.config.objective import FULL_ATTENTION
from moe_train.data.events.schema import Schema
from moe_train.models.moe.layer import MoELayer
from moe_train.models.transformer.embedding import NOISE_KNOTS, embed_events, embed_level, event_ids
from moe_train.models.transformer.layer_loop import within_documents
from moe_train.routing.context import Tokens


class RoutedModel(Qwen3Model):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.sees_all = config.objective in FULL_ATTENTION
        self.schema = Schema.model_validate(config.events) if config.events else None
        if config.objective == "masked":
            self.embed_mask = nn.Embedding(1, config.hidden_size)
        if config.objective == "denoise":
            self.embed_noise = nn.Embedding(NOISE_KNOTS, config.hidden_size)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        *,
        inputs_embeds: Tensor | None = None,
        valid: Tensor | None = None,
        events: Tensor | None = None,
        masked: Tensor | None = None,
        noise_level: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """`valid` marks what is not padding in packed rows, which can have no attention mask.

        Args:
            events: [R, L, inputs], in place of `input_ids`, for a model of an event table.
            masked: [R, L] the positions that a `masked` model is not to see.
            noise_level: [R] what a `denoise` model is told. Default: 0.
        """
        if self.schema and events is not None:
            input_ids = event_ids(self.schema, events)
            inputs_embeds = embed_events(self.embed_tokens, self.schema, events)
        elif self.schema or (input_ids is None) == (inputs_embeds is None):
            raise ValueError(
                "give events" if self.schema else "give one of input_ids and inputs_embeds"
            )
        embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if masked is not None:
            embedded = self.embed_mask(masked.long() * 0).where(masked[..., None], embedded)
            input_ids = None if input_ids is None else input_ids.where(~masked, 0)
        if self.config.objective == "denoise":
            embedded = embedded + embed_level(self.embed_noise, noise_level)
        if self.sees_all:
            if kwargs.get("cache") is not None:
                raise ValueError(
                    f"a {self.config.objective} model sees a whole row, so it can use no cache"
                )
            mask = within_documents(embedded, kwargs.get("position_ids"), attention_mask)
            attention_mask = {"full_attention": mask}
            kwargs["use_cache"] = False
        return self.run_layers(
            input_ids, valid, inputs_embeds=embedded, attention_mask=attention_mask, **kwargs
        )

    def run_layers(self, input_ids: Tensor | None, valid: Tensor | None, **kwargs: Any) -> Any:
        # As an argument, so that a recomputed block sees the ids of its own forward pass.
        return super().forward(token_ids=input_ids, **kwargs)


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

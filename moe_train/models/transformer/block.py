"""Qwen3's layer loop and block, which also tell a routed layer about its tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from moe_train.config.objective import FULL_ATTENTION
from moe_train.config.routing import MoEConfig, PathsConfig
from moe_train.models.moe.experts import Experts
from moe_train.models.moe.layer import MoELayer
from moe_train.models.moe.path_layer import PathLayer
from moe_train.models.moe.routed_layer import moe_layers, recording
from moe_train.models.transformer.embedding import NOISE_KNOTS, embed_level, embedder_for
from moe_train.models.transformer.fused import FusedAttention, FusedRMSNorm
from moe_train.models.transformer.layer_loop import within_documents
from moe_train.routing.connections import Connector
from moe_train.routing.context import PATHS, RoutingContext, Tokens
from moe_train.routing.router import Router


class RoutedModel(qwen3.Qwen3Model):
    _no_split_modules = ["RoutedBlock"]  # noqa: RUF012
    takes_sharing = True  # with any kernel, so that it needs no other name for its own

    def __init__(self, config: Any) -> None:
        qwen3.Qwen3PreTrainedModel.__init__(self, config)
        self.padding_idx = config.pad_token_id
        self.vocab_size = config.vocab_size
        rows = config.padded_vocab_size
        self.embed_tokens = nn.Embedding(rows, config.hidden_size, self.padding_idx)
        self.layers = nn.ModuleList(map(self.new_block, range(config.num_hidden_layers)))
        self.norm = FusedRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = qwen3.Qwen3RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.has_sliding_layers = "sliding_attention" in config.layer_types
        self.sees_all = config.objective in FULL_ATTENTION
        self.embedder = embedder_for(config)
        if config.objective == "masked":
            self.embed_mask = nn.Embedding(1, config.hidden_size)
        if config.objective == "denoise":
            self.embed_noise = nn.Embedding(NOISE_KNOTS, config.hidden_size)
        self.post_init()

    def new_block(self, number: int) -> "RoutedBlock":
        return RoutedBlock(self.config, number)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router | Experts):
            for name, parameter in module.named_parameters(recurse=False):
                if isinstance(module, Experts) or name == "weight":
                    initialization.normal_(parameter, std=self.config.initializer_range)
        if isinstance(module, Experts | Connector):
            for name, values in module.initial_values().items():
                initialization.copy_(module.get_parameter(name), values)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        *,
        inputs_embeds: Tensor | None = None,
        valid: Tensor | None = None,
        masked: Tensor | None = None,
        noise_level: Tensor | None = None,
        output_router_logits: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """`valid` marks what is not padding in packed rows, which can have no attention mask.

        A model with an `embedder` takes that one's argument in place of `input_ids`.

        Args:
            masked: [R, L] the positions that a `masked` model is not to see.
            noise_level: [R] what a `denoise` model is told. Default: 0.
        """
        if self.embedder:
            if (inputs := kwargs.pop(self.embedder.argument, None)) is None:
                raise ValueError(f"give {self.embedder.argument}")
            input_ids = self.embedder.ids(inputs)
            inputs_embeds = self.embedder.embed(self.embed_tokens, inputs)
        elif (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give one of input_ids and inputs_embeds")
        embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if masked is not None:
            embedded = self.embed_mask(masked.long() * 0).where(masked[..., None], embedded)
            input_ids = None if input_ids is None else input_ids.where(~masked, 0)
        if self.config.objective == "denoise":
            embedded = embedded + embed_level(self.embed_noise, noise_level)
        if self.sees_all:
            if kwargs.get("cache") is not None:
                raise ValueError(
                    f"a {self.config.objective} model sees a whole sequence, so it can use no cache"
                )
            mask = within_documents(embedded, kwargs.get("position_ids"), attention_mask)
            attention_mask = {"full_attention": mask}
            kwargs["use_cache"] = False
        kwargs |= {"inputs_embeds": embedded, "attention_mask": attention_mask}
        if not output_router_logits:
            return self.run_layers(input_ids, valid, **kwargs)
        with recording(moe_layers(self)) as contexts:
            output = self.run_layers(input_ids, valid, **kwargs)
        return MoeModelOutputWithPast(**output, router_logits=router_logits(contexts))

    def run_layers(self, input_ids: Tensor | None, valid: Tensor | None, **kwargs: Any) -> Any:
        # As an argument, so that a recomputed block sees the ids of its own forward pass.
        return super().forward(token_ids=input_ids, **kwargs)


def router_logits(contexts: list[RoutingContext]) -> tuple[Tensor, ...]:
    """Return [T, E] for each call of a router of experts."""
    decisions = (item for context in contexts for item in context.decisions.items())
    return tuple(decision.record.logits for (group, _), decision in decisions if group != PATHS)


class RoutedBlock(qwen3.Qwen3DecoderLayer):
    def __init__(self, config: Any, number: int, attention: FusedAttention | None = None) -> None:
        GradientCheckpointingLayer.__init__(self)
        self.self_attn = attention or FusedAttention(config, number)
        self.mlp = _feed_forward(config, number)
        self.input_layernorm = FusedRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = FusedRMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, hidden_states: Tensor, token_ids: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        mixed, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        needed = isinstance(self.mlp, MoELayer) and self.mlp.tokens is None
        tokens = tokens_in(hidden_states, token_ids, kwargs["position_ids"]) if needed else None
        return self.feed_forward(hidden_states + mixed, tokens)

    def feed_forward(self, stream: Tensor, tokens: Tokens | None) -> Tensor:
        """Add the feed-forward layer's output. A routing context's tokens go before those given."""
        norm = self.post_attention_layernorm
        mlp = self.mlp
        if not isinstance(mlp, MoELayer):
            added: Tensor = mlp(norm(stream))
        else:
            added = mlp(stream, norm, tokens if mlp.tokens is None else mlp.tokens)
        return stream + added


def _feed_forward(config: Any, number: int) -> nn.Module:
    moe = MoEConfig.model_validate(config.moe or {"experts": 0})
    paths = PathsConfig.model_validate(config.paths or {})
    if number not in moe.routed_blocks(config.num_hidden_layers):
        dense: nn.Module = qwen3.Qwen3MLP(config)
        return dense
    if paths.enabled:
        return PathLayer(config.hidden_size, moe, paths, config.initializer_range)
    return MoELayer(config.hidden_size, moe)


def tokens_in(
    stream: Tensor, ids: Tensor | None, positions: Tensor, valid: Tensor | None = None
) -> Tokens:
    positions = positions.expand(stream.shape[:2])
    has_ids = ids is not None
    ids = torch.full_like(positions, -1) if ids is None else ids
    valid = torch.ones_like(ids, dtype=torch.bool) if valid is None else valid.view_as(ids)
    return Tokens.of(ids, positions, valid, has_ids=has_ids)

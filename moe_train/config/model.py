"""The `model` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from moe_train.config.fields import DERIVED, BelowOne, Positive, Section, Size
from moe_train.config.routing import MoEConfig, PathsConfig


class ModelConfig(Section):
    hidden_size: Size = 128
    """Width of the residual stream."""
    layers: Size = 4
    """Transformer blocks."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size = DERIVED
    """Key and value heads. Default: half of `heads`, or all of an odd number."""
    head_size: Size = DERIVED
    """Default: `hidden_size / heads`."""
    mlp_size: Size = DERIVED
    """Inner width of a dense MLP. Default: that of a token's experts together, for equal FLOPs."""
    tie_embeddings: bool = False
    """Use one matrix for the embedding and the output."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary position embedding."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    dropout: BelowOne = 0.0
    """Attention dropout. Above 0, the step depends on the layout."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """`auto` is flash attention for a 16-bit run on a GPU with the `flash` extra, else `sdpa`."""
    moe: MoEConfig = Field(default_factory=MoEConfig)
    paths: PathsConfig = Field(default_factory=PathsConfig)

    @model_validator(mode="after")
    def _settle_sizes(self) -> Self:
        moe = self.moe
        moe.expert_size = moe.expert_size or self.hidden_size
        self.mlp_size = self.mlp_size or moe.active_size
        self.kv_heads = self.kv_heads or (self.heads if self.heads % 2 else self.heads // 2)
        if not self.head_size and self.hidden_size % self.heads:
            raise ValueError(
                f"model.hidden_size ({self.hidden_size}) does not divide by model.heads "
                f"({self.heads}); change one of them, or set model.head_size"
            )
        self.head_size = self.head_size or self.hidden_size // self.heads
        if self.head_size % 2:
            raise ValueError(
                f"the head size is {self.head_size}, but rotary positions need an even one; "
                "change model.hidden_size, model.heads or model.head_size"
            )
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})"
            )
        if moe.experts and moe.dense_layers >= self.layers:
            raise ValueError(
                f"model.moe.dense_layers ({moe.dense_layers}) leaves none of model.layers "
                f"({self.layers}) routed; lower it, or set model.moe.experts=0 for a dense model"
            )
        if self.paths.enabled and not moe.experts:
            raise ValueError("model.paths.enabled needs model.moe.experts of 1 or more")
        self.paths.check_budget("model.paths.budget", self.paths.budget, moe)
        return self

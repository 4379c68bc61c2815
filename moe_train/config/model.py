"""The `model` and `balance` sections."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from moe_train.config.fields import BelowOne, Count, NonNegative, Positive, Section, Size

# A size that defaults to a function of the others: None until the section is validated.
_DERIVED: Any = None


class MoEConfig(Section):
    experts: Count = 16
    """Routed experts in each layer. 0 gives the dense baseline."""
    top_k: Size = _DERIVED
    """Experts that each token uses. Default: 2, or 1 with one expert."""
    expert_size: Size = _DERIVED
    """Inner width of an expert. Default: `model.hidden_size`."""
    shared_experts: Count = 0
    """Further experts of the same width that every token uses."""
    dense_layers: Count = 0
    """Leading layers that keep a dense MLP."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    """How logits become scores."""
    normalize: bool = True
    """Make the chosen experts' weights sum to 1. Never applied at `top_k: 1`."""
    scale: Positive = 1.0
    """Multiplies the routing weights."""

    @model_validator(mode="after")
    def _settle_top_k(self) -> Self:
        self.top_k = self.top_k or (1 if self.experts == 1 else 2)
        if 0 < self.experts < self.top_k:
            raise ValueError(
                f"model.moe.top_k is {self.top_k}, but model.moe.experts is only {self.experts}; "
                f"choose top_k from 1 to {self.experts}"
            )
        return self


class ModelConfig(Section):
    hidden_size: Size = 128
    """Width of the residual stream."""
    layers: Size = 4
    """Transformer blocks."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size = _DERIVED
    """Key and value heads. Default: half of `heads`, or all of an odd number."""
    head_size: Size = _DERIVED
    """Default: `hidden_size / heads`."""
    mlp_size: Size = _DERIVED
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

    @model_validator(mode="after")
    def _settle_sizes(self) -> Self:
        moe = self.moe
        moe.expert_size = moe.expert_size or self.hidden_size
        self.mlp_size = self.mlp_size or (moe.top_k + moe.shared_experts) * moe.expert_size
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
        return self


class BalanceConfig(Section):
    load: NonNegative = 0.01
    """Weight of the load loss."""
    z: NonNegative = 0.001
    """Weight of the router z-loss."""
    importance: NonNegative = 0.0
    """Weight of the importance loss."""
    entropy: NonNegative = 0.0
    """Weight of the entropy loss."""
    scope: Literal["sequence", "global"] = "sequence"
    """Where the load loss takes expert shares from: each row, or the previous global batch."""
    bias_rate: NonNegative = 0.0
    """Step of the loss-free selection bias. 0 is off."""

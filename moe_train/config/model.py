"""The `model` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moe_train.config.connections import ConnectionsConfig
from moe_train.config.fields import (
    DERIVED,
    BelowOne,
    Component,
    Count,
    Fraction,
    Free,
    NonNegative,
    OffloadChoice,
    Positive,
    Precision,
    Section,
    Size,
    Text,
)
from moe_train.config.routing import MoEConfig, PathsConfig
from moe_train.config.seams import Arguments

# Keys that say how a run holds and runs its weights, and not what they mean.
OF_THE_RUN = (
    "model.attention",
    "model.dropout",
    "model.offload",
    "model.quantize",
    "model.trust_remote_code",
)
_MOST_HEADS = 16


class ModelConfig(Section):
    pretrained: Text | None = None
    """A transformers model to start from, which also sets the sizes: a hub id or a folder."""
    architecture: Text | None = None
    """A transformers config to train from scratch: a hub id, a folder, a JSON file or a \
`model_type`. It keeps its own sizes, except for those that you or `size` set."""
    overrides: Arguments = Field(default_factory=dict)
    """Further keys of the `architecture`'s config, by transformers' names."""
    revision: Text | None = None
    """The branch, tag or commit of a hub model."""
    commit: Free[Text | None] = None
    """The commit of a hub model, which a run records here. If it is given, it is the one that is \
loaded, and any `revision` must lead to it."""
    trust_remote_code: Free[bool] = False
    """Run the Python code that comes with `pretrained`, or that lies in a run or an export. A \
value that is stored in a run is ignored."""
    dtype: Precision | None = None
    """The dtype of the `pretrained` weights, which a run finds in their files and records here. \
Frozen weights are held in it, and an export is written in it."""
    quantize: Literal["nf4", "int8"] | None = None
    """Hold the frozen matrices of attention, MLPs and experts in 4 or 8 bits, for QLoRA. \
Matrices that are already stored in that few bits stay as they are."""
    offload: Free[OffloadChoice] = "auto"
    """Where frozen weights live. `none`: on the device. `cpu`: the experts stay in host memory, \
beside a GPU. `disk`: they are read from their files as they are used. `auto` takes the fastest \
that fits."""
    reinit_fraction: Fraction = 0.0
    """When upcycling, the fraction of each expert's neurons to reinitialise."""
    hidden_size: Size = 128
    """Width of the residual stream."""
    layers: Size = 4
    """Number of transformer blocks."""
    heads: Size = 4
    """Number of query heads."""
    kv_heads: Size = DERIVED
    """Number of key and value heads. Default: half of `heads`, or `heads` if that is odd."""
    head_size: Size = DERIVED
    """Width of an attention head. Default: `hidden_size / heads`."""
    mlp_size: Size = DERIVED
    """Inner width of a dense MLP. Default: the total of one token's experts, for equal FLOPs."""
    tie_embeddings: bool = False
    """Use one matrix for the embedding and the output."""
    rope_theta: Positive = 10_000.0
    """Base of the rotary position embedding."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""
    init_scale: dict[Component, NonNegative] = Field(default_factory=dict)
    """Multipliers of `init_std`, by component."""
    dropout: BelowOne = 0.0
    """Attention dropout, or every dropout of a pretrained model. Above 0, the step depends on the \
parallelism strategy."""
    attention: Free[Literal["auto", "sdpa", "eager", "varlen", "flash_attention_2"]] = "auto"
    """For a 16-bit run on a GPU, `auto` takes flash-attn if it is installed, or else torch's \
`varlen`, where they suit the model. Otherwise it is `sdpa`, or on a CPU our C++ kernel."""
    mtp: Annotated[Count, Field(le=_MOST_HEADS)] = 0
    """Number of multi-token prediction heads to train. Each predicts one token further ahead. A \
next-token fine-tune trains the heads that its model has, unless it trains only some experts."""
    moe: MoEConfig = Field(default_factory=MoEConfig)
    paths: PathsConfig = Field(default_factory=PathsConfig)
    connections: ConnectionsConfig = Field(default_factory=ConnectionsConfig)

    @property
    def pinned_revision(self) -> str | None:
        """The revision from which every file of a hub model comes."""
        return self.commit or self.revision

    @property
    def outside_origin(self) -> str | None:
        """The transformers model or config that it comes from, unless our own keys describe it."""
        return self.pretrained or self.architecture

    @property
    def is_sized(self) -> bool:
        """Whether the sizes are known. A transformers model's are not until it has been opened."""
        sizes = {"hidden_size", "layers", "mlp_size"}
        return self.outside_origin is None or sizes <= self.model_fields_set

    @model_validator(mode="after")
    def _settle(self) -> Self:
        moe = self.moe
        if self.pretrained and not moe.groups:
            moe.derive("experts", 0)
        moe.derive("expert_size", (self.pretrained and self.mlp_size) or self.hidden_size)
        if self.pretrained and self.is_sized and not moe.groups and moe.experts:
            parts = self.mlp_size // moe.expert_size  # a token needs all of a split MLP
            moe.derive("top_k", min(moe.experts, max(moe.top_k, parts)))
        self.derive("mlp_size", moe.active_size)
        self.derive("kv_heads", self.heads if self.heads % 2 else self.heads // 2)
        self.derive("head_size", self.hidden_size // self.heads)
        self._check_origin()
        if not self.outside_origin:
            self._check_heads()
        if self.is_sized:
            self._check_routing()
        self.paths.check_budget("model.paths.budget", self.paths.budget, moe)
        if (given := self.paths.model_fields_set) and "enabled" not in given:
            raise ValueError(
                f"model.paths.{min(given)} has no effect without model.paths.enabled=true"
            )
        return self

    def _check_origin(self) -> None:
        if self.pretrained and self.architecture:
            raise ValueError("model.pretrained has its own architecture; leave one of the two out")
        if self.pretrained and self.connections.kind == "layers":
            raise ValueError(
                "model.connections.kind=layers trains from scratch; for model.pretrained, use heads"
            )
        if self.overrides and not self.architecture:
            raise ValueError("model.overrides has no meaning without model.architecture")
        if self.revision and not self.outside_origin:
            raise ValueError("model.revision has no meaning without model.pretrained")
        for key in ("commit", "dtype", "reinit_fraction"):
            if getattr(self, key) and not self.pretrained:
                raise ValueError(f"model.{key} has no meaning without model.pretrained")

    def _check_heads(self) -> None:
        if "head_size" not in self.model_fields_set and self.hidden_size % self.heads:
            raise ValueError(
                f"model.hidden_size ({self.hidden_size}) does not divide by model.heads "
                f"({self.heads}); change one of them, or set model.head_size"
            )
        if self.head_size % 2:
            raise ValueError(
                f"the head size is {self.head_size}, but rotary positions need an even one; "
                "change model.hidden_size, model.heads or model.head_size"
            )
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})"
            )

    def _check_routing(self) -> None:
        moe = self.moe
        if moe.layers and (moe.dense_layers or max(moe.layers) >= self.layers):
            raise ValueError(
                f"model.moe.layers must be from 0 to {self.layers - 1}, and cannot go with "
                "model.moe.dense_layers"
            )
        if moe.experts and moe.dense_layers >= self.layers:
            raise ValueError(
                f"model.moe.dense_layers ({moe.dense_layers}) leaves none of model.layers "
                f"({self.layers}) routed; lower it, or set model.moe.experts=0 for a dense model"
            )
        if self.paths.enabled and not moe.experts:
            raise ValueError("model.paths.enabled needs model.moe.experts of 1 or more")

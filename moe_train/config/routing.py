"""The sections that describe routing: `model.moe`, `model.paths` and `balance`."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from moe_train.config.fields import DERIVED, Count, NonNegative, Positive, Section, Size, Text
from moe_train.config.seams import BALANCE_LOSSES, EXPERTS, ROUTERS, PluginConfig

_UNRANKED = ("relu", "expert_choice", "hash")

PathName = Literal["fast", "standard", "expert", "deep", "ultra_deep"]
PASSES: dict[PathName, int] = {"fast": 0, "standard": 0, "expert": 1, "deep": 2, "ultra_deep": 4}


RouterName = Annotated[str, BeforeValidator(ROUTERS.check)]


def _without_removed(entries: Any) -> Any:
    if isinstance(entries, dict):
        return {name: entry for name, entry in entries.items() if entry is not None}
    return {} if entries is None else entries


class GroupConfig(Section):
    experts: Size
    """Experts in the group."""
    top_k: Size = 1
    """How many of the group's experts a token uses."""
    router: RouterName | None = None
    """The group's router. Default: `model.moe.router`."""
    scale: Positive | None = None
    """Multiplies the group's routing weights. Default: `model.moe.scale`."""

    @model_validator(mode="before")
    @classmethod
    def _from_size(cls, value: Any) -> Any:
        return value if isinstance(value, dict | GroupConfig) else {"experts": value}


class MoEConfig(Section):
    experts: Count = 16
    """Routed experts in each layer. 0 gives the dense baseline. With `groups`, their sum. With \
`model.pretrained` the default is that model's, and setting it upcycles a dense model."""
    top_k: Size = DERIVED
    """Experts per token: the maximum for `top_p`, and the mean for `relu` and `expert_choice`. \
Default: 2, or 4 for `top_p`, and at most `experts`. With `groups`, their sum."""
    expert_size: Size = DERIVED
    """Inner width of an expert. Default: `model.hidden_size`, or when upcycling the MLP's."""
    expert: Annotated[str, BeforeValidator(EXPERTS.check)] = "swiglu"
    """What a routed expert computes: `swiglu` or `package.module:Class`."""
    shared_experts: Count = 0
    """Further experts of the same width that every token uses."""
    dense_layers: Count = 0
    """Leading layers that keep a dense MLP."""
    layers: Annotated[list[Count], Field(min_length=1)] | None = None
    """Which layers are MoE layers, counted from 0. An alternative to `dense_layers`."""
    router: RouterName = "softmax"
    """`softmax`, `sigmoid`, `top_p`, `relu`, `expert_choice`, `hash` or `package.module:Class`."""
    normalize: bool = True
    """For `softmax` and `sigmoid`: make a token's weights sum to 1. Never applied at `top_k: 1`."""
    scale: Positive = 1.0
    """Multiplies the routing weights."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.4
    """For `top_p`: the total probability that a token's experts must reach."""
    max_k: Size | None = None
    """For `relu` and `expert_choice`: the maximum number of experts per token. Default: all."""
    selection_groups: Size = 1
    """For group-limited selection: the number of equal groups of consecutive experts."""
    top_groups: Size = 1
    """How many of the `selection_groups` a token may choose its experts from."""
    noise: NonNegative = 0.0
    """Standard deviation of the noise on the router's logits at the first step."""
    noise_steps: Size = 200
    """Steps over which the noise falls linearly to 0."""
    capacity_factor: Positive | None = None
    """In training, the most tokens of a document that an expert takes, as a multiple of an even \
share. Default: no limit (dropless)."""
    groups: dict[Text, GroupConfig] = Field(default_factory=dict)
    """Named pools of experts, each with a router of its own."""

    @property
    def active_size(self) -> int:
        """The inner width of one token's experts together."""
        return (self.top_k + self.shared_experts) * self.expert_size

    @property
    def slots(self) -> int:
        """The most experts that one router gives a token."""
        unbounded = self.router in ("relu", "expert_choice")
        return min(self.max_k or self.experts, self.experts) if unbounded else self.top_k

    def routed_blocks(self, blocks: int) -> list[int]:
        return sorted(set(self.layers or range(self.dense_layers, blocks))) if self.experts else []

    def pools(self) -> list["MoEConfig"]:
        """Return the settings of each of a layer's routers: one for each group, or this section."""
        return [
            self.model_copy(update={"groups": {}, **group.model_dump(exclude_none=True)})
            for group in self.groups.values()
        ] or [self]

    _removing = field_validator("groups", mode="before")(_without_removed)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.groups:
            self._settle_groups()
        else:
            self.derive("top_k", min(self.experts or 2, 4 if self.router == "top_p" else 2))
        places = [f"model.moe.groups.{name}" for name in self.groups] or ["model.moe"]
        for place, pool in zip(places, self.pools(), strict=True):
            if 0 < pool.experts < pool.top_k:
                raise ValueError(
                    f"{place}.top_k is {pool.top_k}, but {place}.experts is only {pool.experts}; "
                    f"choose top_k from 1 to {pool.experts}"
                )
            if pool.max_k and pool.max_k < pool.top_k:
                raise ValueError(
                    f"model.moe.max_k is {pool.max_k}, below {place}.top_k; "
                    f"choose it from {pool.top_k} to {pool.experts}"
                )
        if self.experts:
            self._check_selection_groups()
        return self

    def _settle_groups(self) -> None:
        # By name, so that an expert's number does not depend on how a file orders its keys.
        self.groups = dict(sorted(self.groups.items()))
        for name in self.groups:
            if re.search(r"[./]|^layer_\d+$", name):
                raise ValueError(
                    f"model.moe.groups has the name {name!r}, which would clash with keys or "
                    "metrics; use no dot, no slash and not layer_N"
                )
        for key in ("experts", "top_k"):
            total = sum(getattr(group, key) for group in self.groups.values())
            if key in self.model_fields_set and getattr(self, key) != total:
                raise ValueError(
                    f"model.moe.{key} is {getattr(self, key)}, but that of model.moe.groups adds "
                    f"up to {total}; leave it out, and set model.moe.groups.NAME.{key}"
                )
            self.derive(key, total)

    def _check_selection_groups(self) -> None:
        groups = self.selection_groups
        kept = self.top_groups
        if groups > 1 and (self.groups or self.router in _UNRANKED):
            raise ValueError(
                "model.moe.selection_groups needs the softmax, sigmoid or top_p router, and no "
                "model.moe.groups; set it to 1"
            )
        if self.experts % groups:
            raise ValueError(
                f"model.moe.selection_groups ({groups}) must divide model.moe.experts "
                f"({self.experts})"
            )
        fewest = math.ceil(self.top_k * groups / self.experts)
        if not fewest <= kept <= groups:
            raise ValueError(
                f"model.moe.top_groups is {kept}; for top_k {self.top_k} and {groups} "
                f"selection_groups, choose it from {fewest} to {groups}"
            )


class PathsConfig(Section):
    enabled: bool = False
    """Let each token choose, in each MoE layer, how much feed-forward compute it gets."""
    budget: float = 0.75
    """The target for the mean cost per token, where the `expert` path costs 1."""
    warmup_steps: Count = 0
    """Initial steps in which every token takes the `expert` path."""
    force: PathName | None = None
    """Send every token down this path, which must be one of `choices`."""
    choices: list[PathName] = Field(default=list(PASSES))
    """The paths that a token may choose from."""
    standard_cost: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """Width of the `standard` path's MLP, relative to the total of one token's experts."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    """How fast the price of compute adapts when the mean cost misses `budget`."""
    noise: NonNegative = 0.3
    """Scale of the Gumbel noise, once the warm-up is over."""
    noise_steps: Size = 100
    """Steps over which the noise falls linearly to 0."""

    def standard_size(self, moe: MoEConfig) -> int:
        return max(1, round(self.standard_cost * moe.active_size))

    def costs(self, moe: MoEConfig) -> list[float]:
        """Return the FLOPs of each of `choices`, relative to the `expert` path's."""
        standard = self.standard_size(moe) / moe.active_size
        return [standard if name == "standard" else PASSES[name] for name in self.choices]

    def check_budget(self, key: str, budget: float, moe: MoEConfig) -> None:
        low, *_, high = self.costs(moe)
        if not low <= budget <= high:
            raise ValueError(
                f"{key} is {budget:g}, outside the paths' costs; choose it from {low:g} "
                f"({self.choices[0]}) to {high:g} ({self.choices[-1]})"
            )

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        vars(self)["choices"] = [name for name in PASSES if name in self.choices]
        if len(self.choices) < 2 or not PASSES[self.choices[-1]]:
            raise ValueError(
                "model.paths.choices needs at least two paths, and one of expert, deep and "
                "ultra_deep among them"
            )
        if self.force not in (None, *self.choices):
            raise ValueError(
                f"model.paths.force is {self.force}; choose from model.paths.choices: "
                f"{', '.join(self.choices)}"
            )
        if self.warmup_steps and "expert" not in self.choices:
            raise ValueError("model.paths.warmup_steps needs expert in model.paths.choices")
        return self


class ExtraLossConfig(PluginConfig):
    name: Annotated[str, BeforeValidator(BALANCE_LOSSES.check)] = Field(alias="class")
    """A subclass of `moe_train.BalanceLoss`, as `package.module:Class`."""
    weight: NonNegative
    """Its weight in the loss. At 0 it is only logged."""


class BalanceConfig(Section):
    load: NonNegative = 0.01
    """Weight of the load-balancing loss."""
    z: NonNegative = 0.001
    """Weight of the router z-loss."""
    importance: NonNegative = 0.0
    """Weight of the importance loss."""
    entropy: NonNegative = 0.0
    """Weight of the entropy loss."""
    scope: Literal["sequence", "global"] = "sequence"
    """Where the load-balancing loss takes the experts' shares from: each sequence, or the \
previous global batch."""
    bias_rule: Literal["sign", "quantile"] = "sign"
    """For auxiliary-loss-free balancing: `sign` moves each selection bias by a fixed amount, and \
`quantile` solves for the bias that would have balanced the step's global batch."""
    bias_rate: NonNegative = 0.0
    """For `sign`: how far a selection bias moves per step. 0 is off. For `quantile`: the fraction \
of the way to the solution that it moves, by default 1."""
    paths: NonNegative = 0.1
    """Weight of the load-balancing loss that keeps every path in use."""
    extra: dict[Text, ExtraLossConfig] = Field(default_factory=dict)
    """Your own auxiliary losses, by the name under which they are logged."""

    _removing = field_validator("extra", mode="before")(_without_removed)

    @model_validator(mode="after")
    def _settle_bias(self) -> Self:
        if self.bias_rule == "quantile":
            self.derive("bias_rate", 1.0)
            if not 0.05 <= self.bias_rate <= 1:
                raise ValueError(
                    f"balance.bias_rate is {self.bias_rate:g}, but with bias_rule=quantile it is a "
                    "fraction of the solved change; choose it from 0.05 to 1"
                )
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        # By name, so that the order of a sum does not depend on how a file orders its keys.
        vars(self)["extra"] = dict(sorted(self.extra.items()))
        taken = (*BALANCE_LOSSES.built_in, "l1", "paths", "sparsity", "total")
        for name in self.extra:
            if name in taken or re.search("[./]", name):
                raise ValueError(
                    f"balance.extra.{name} would clash with keys or metrics; use no dot, no slash "
                    f"and none of {', '.join(taken)}"
                )
        return self

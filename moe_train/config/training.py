"""The `optim` and `train` sections."""

import math
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from moe_train.config.fields import (
    BelowOne,
    Component,
    Count,
    Fixed,
    Fraction,
    Free,
    NonNegative,
    Positive,
    Precision,
    Section,
    Size,
    Steers,
    listed,
)
from moe_train.config.lora import LoraConfig
from moe_train.config.seams import CALLBACKS, OPTIMIZERS, Arguments, PluginConfig
from moe_train.config.tree import Tree
from moe_train.errors import first_that_holds

BUDGET_KEYS = ("train.steps", "train.tokens", "train.epochs")
# Each group's keys say one thing in different units.
ALTERNATIVES = (BUDGET_KEYS, ("optim.warmup_steps", "optim.warmup_ratio"))
BY_DEVICE = ("auto", "fastest")  # values that leave a choice to the hardware
_SCHEDULE_KEYS = {
    "warmup_min_lr": ("WarmupLR", "WarmupDecayLR"),
    "warmup_min_ratio": ("WarmupCosineLR",),
    "total_steps": ("WarmupDecayLR", "WarmupCosineLR"),
}

Hidden = Literal["attention", "mlp", "experts", "other"]
Components = Annotated[list[Component], BeforeValidator(listed)]
Numbers = Annotated[list[Count], Field(min_length=1), BeforeValidator(listed)]


class OptimConfig(Section):
    name: Fixed[Annotated[str, BeforeValidator(OPTIMIZERS.check)]] = "adamw"
    """`adamw`, `sgd`, `muon` or `package.module:Class`, such as `torch.optim:Adamax`. `muon` \
updates the `matrices`, and leaves the rest to AdamW."""
    args: Fixed[Arguments] = Field(default_factory=dict)
    """Further keyword arguments of the optimizer's constructor."""
    lr: NonNegative = 3e-3
    """Peak learning rate. For a fine-tune the default is 5e-5, or 2e-4 with LoRA."""
    lr_scale: dict[Component, NonNegative] = Field(default_factory=dict)
    """Learning-rate multipliers, by component."""
    schedule: Literal[
        "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "cosine", "linear", "wsd", "constant"
    ] = "cosine"
    """The learning-rate schedule after the warm-up. `wsd` holds the peak, then decays linearly. \
The `Warmup` names are DeepSpeed's schedulers."""
    warmup_steps: Count | None = None
    """Steps of warm-up to the peak learning rate. Default: 20 from scratch."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a fraction of the run's steps, in place of `warmup_steps`. Default: 0.1 for \
a fine-tune."""
    warmup_type: Literal["log", "linear"] | None = None
    """The warm-up's shape. Default: `log` for DeepSpeed's schedulers, and `linear` for the \
others."""
    warmup_min_lr: NonNegative = 0.0
    """For `WarmupLR` and `WarmupDecayLR`: the first learning rate, and the end of the decay."""
    warmup_min_ratio: Fraction = 0.0
    """For `WarmupCosineLR`: where the warm-up starts, as a fraction of the peak."""
    total_steps: Size | None = None
    """For `WarmupDecayLR` and `WarmupCosineLR`: where the decay ends. Default: the run's length."""
    min_lr_ratio: Fraction = 0.1
    """The learning rate at the end of the decay, as a fraction of the peak."""
    decay_fraction: Fraction = 0.2
    """For `wsd`: the fraction of all steps over which the learning rate decays."""
    weight_decay: NonNegative = 0.1
    """Weight decay. It applies to matrices, not to norms. For a fine-tune the default is 0."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """AdamW's decay rates for its first and second moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: BelowOne = 0.0
    """SGD's momentum."""
    matrices: Fixed[Annotated[list[Hidden], BeforeValidator(listed)]] = Field(
        default=list(get_args(Hidden))
    )
    """The components whose matrices `muon` updates. Of `other`, it takes the linear maps inside a \
block, such as those of linear attention."""
    muon_momentum: BelowOne = 0.95
    """Muon's momentum."""
    muon_cubic_rounds: Annotated[Size, Field(le=10)] | None = None
    """Orthogonalise with this many cubic Newton-Schulz rounds, of two matmuls each. Default: \
Muon's usual five quintic rounds, of three matmuls each."""

    @property
    def follows_deepspeed(self) -> bool:
        return self.schedule.startswith("Warmup")

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of the optimizer's constructor."""
        adamw = {"betas": self.betas, "eps": self.eps, "fused": True}
        built_in: dict[str, dict[str, Any]] = {
            "adamw": adamw,
            "muon": adamw
            | {"momentum": self.muon_momentum, "cubic_rounds": self.muon_cubic_rounds},
            "sgd": {"momentum": self.momentum},
        }
        return {"lr": self.lr, **built_in.get(self.name, {}), **self.args}

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        for key in self.args.keys() & {"lr", "weight_decay"}:
            raise ValueError(f"optim.args.{key} would be overridden; set optim.{key}")
        for key in ("betas", "eps", "momentum") if self.name not in OPTIMIZERS.built_in else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"optim.{key} does not reach {self.name}; set optim.args.{key}")
        return self

    @model_validator(mode="after")
    def _settle_warmup(self) -> Self:
        if self.warmup_ratio is None:
            self.derive("warmup_steps", 20)
        elif self.warmup_steps is not None:
            raise ValueError(
                "optim.warmup_steps and optim.warmup_ratio each set the warm-up; keep one"
            )
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.warmup_type == "log" and not self.follows_deepspeed:
            raise ValueError("optim.warmup_type=log needs one of DeepSpeed's schedulers")
        for key, schedules in _SCHEDULE_KEYS.items():
            if getattr(self, key) and self.schedule not in schedules:
                raise ValueError(f"optim.{key} needs optim.schedule={' or '.join(schedules)}")
        return self


class CallbackConfig(PluginConfig):
    name: Annotated[str, BeforeValidator(CALLBACKS.check)] = Field(alias="class")
    """A subclass of `moe_train.Callback`, as `package.module:Class`."""


# What to merge into `train` to undo each way of training a part of the model.
WITHOUT_LORA: Tree = {"lora": None, "unfreeze": []}
ALL_EXPERTS: Tree = dict.fromkeys(["only_experts", "select_experts", "selected_experts"])


class TrainConfig(Section):
    steps: Free[Size | None] = None
    """The run's length in steps. From scratch the default is 500."""
    tokens: Free[Size | None] = None
    """The run's length in tokens, rounded up to whole steps."""
    epochs: Free[Positive | None] = None
    """The run's length in passes over the training data, rounded up to whole steps. Default: \
3 for a fine-tune."""
    batch_size: Fixed[Size] = 16
    """Global batch size: sequences per step, over all ranks. For a fine-tune the default is \
smaller if an epoch would have under 16 steps."""
    micro_batch_size: Free[Size | Literal["auto"]] = "auto"
    """Sequences per forward pass on one rank. Gradient accumulation makes up the rest of the \
batch. `auto` takes what fits the memory, up to 65,536 tokens on a GPU and 8,192 on a CPU."""
    precision: Steers[Literal["auto", "fastest", Precision]] = "auto"
    """Mixed precision. On a GPU, `auto` is bf16, or fp16 if it lacks bf16. On a CPU it is fp32, \
or bf16 for a 16-bit pretrained model if the CPU has bf16 instructions. `fastest` gives any model \
bf16 on such a CPU."""
    fp32_warmup_steps: Free[Count] = 0
    """Steps in fp32 before `precision` applies."""
    clip: Steers[NonNegative] = 1.0
    """Gradient clipping threshold for the global norm. 0 is off."""
    component_clip: Steers[dict[Component, NonNegative]] = Field(default_factory=dict)
    """Gradient clipping thresholds by component, applied before `clip`. 0 is off."""
    freeze: Fixed[Components] = Field(default_factory=list)
    """Components that are not trained."""
    only_experts: Fixed[Numbers | dict[Count, Numbers] | None] = None
    """Train only these experts: a list of their numbers for all layers, or lists by layer."""
    select_experts: Fixed[Annotated[float, Field(gt=0, le=1)] | None] = None
    """Train only the fewest experts of each layer that carry this share of the routing weight."""
    selected_experts: Fixed[Annotated[dict[Count, Numbers], Field(min_length=1)] | None] = None
    """The selected experts, by layer. A run with `select_experts` records them here. To choose \
them yourself, give this key alone."""
    lora: Fixed[LoraConfig] = Field(default_factory=LoraConfig)
    unfreeze: Fixed[Components] = Field(default_factory=list)
    """Components that are also trained in full, beside `lora` or some of the experts. Default: \
`router` when upcycling with LoRA, and otherwise none."""
    activation_checkpointing: Free[bool] = False
    """Recompute each block in backward instead of keeping its activations."""
    expert_parallel: Free[Size] = 1
    """Ranks over which each layer's experts are split. Above 1 needs DeepSpeed or FSDP2."""
    sequence_parallel: Free[Size] = 1
    """Ranks over which each sequence is split. It must divide the heads and `data.seq_len`."""
    expert_kernel: Free[Literal["auto", "native", "triton", "grouped", "torch"]] = "auto"
    """`auto` checks the expert op's back ends on the device and takes the fastest correct one."""
    compile: Free[bool] = False
    """Run each block through `torch.compile`."""
    tf32: Free[bool] = False
    """Let a GPU round the inputs of fp32 matmuls and convolutions to TF32's 10-bit mantissa: all \
of an fp32 run's, and otherwise the routers'."""
    deterministic: Free[bool] = False
    """Ask torch for deterministic GPU kernels, so that a run repeats bit for bit. On a CPU it \
always does."""
    max_skipped_steps: Free[Size] = 25
    """Stop the run after this many consecutive non-finite steps."""
    callbacks: Free[Annotated[list[CallbackConfig], BeforeValidator(listed)]] = Field(
        default_factory=list
    )
    """Your own callbacks: each is `package.module:Class`, or a mapping with `class` and `args`."""

    @property
    def has_budget(self) -> bool:
        return any(self.is_given(key.removeprefix("train.")) for key in BUDGET_KEYS)

    @property
    def least_ranks(self) -> int:
        return math.lcm(self.expert_parallel, self.sequence_parallel)

    @property
    def selects_experts(self) -> bool:
        return bool(self.select_experts or self.selected_experts)

    @property
    def trains_some_experts(self) -> bool:
        return self.only_experts is not None or self.selects_experts

    @property
    def trains_in_part(self) -> bool:
        return bool(self.lora.rank) or self.trains_some_experts

    def trains_in_full(self, component: Component) -> bool:
        return component in self.unfreeze if self.trains_in_part else component not in self.freeze

    @model_validator(mode="after")
    def _settle_budget(self) -> Self:
        given = [
            key for key in BUDGET_KEYS if getattr(self, key.removeprefix("train.")) is not None
        ]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the budget; keep one")
        if not given:
            self.derive("steps", 500)
        return self

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        partial = self.trains_in_part
        faults = {
            "train.select_experts says what trains; leave out train.lora, train.only_experts, "
            "train.freeze, and experts in train.unfreeze": self.selects_experts
            and (self.lora.rank or self.only_experts or self.freeze or "experts" in self.unfreeze),
            "train.lora and train.only_experts each say what trains; keep one": (
                self.lora.rank and self.only_experts is not None
            ),
            "train.freeze is not needed: with train.lora or train.only_experts all else is frozen, "
            "but for train.unfreeze": partial and self.freeze,
            "train.unfreeze needs train.lora or train.only_experts": self.unfreeze and not partial,
            "train.unfreeze has experts, which undoes train.only_experts": (
                self.only_experts is not None and "experts" in self.unfreeze
            ),
        }
        if fault := first_that_holds(faults):
            raise ValueError(fault)
        return self

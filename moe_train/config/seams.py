"""The parts that a user can replace, and the built-in kinds of each. A new kind is one line."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from moe_train.config.extensions import EXTENSIONS
from moe_train.config.fields import Section
from moe_train.plugins import Seam

ROUTERS = Seam(
    "moe_train:Router",
    {
        "softmax": "moe_train.routing.router:Router",
        "sigmoid": "moe_train.routing.routers.sigmoid:SigmoidRouter",
        "top_p": "moe_train.routing.routers.top_p:TopPRouter",
        "relu": "moe_train.routing.routers.relu:ReluRouter",
        "expert_choice": "moe_train.routing.routers.expert_choice:ExpertChoiceRouter",
        "hash": "moe_train.routing.routers.hashed:HashRouter",
    },
)
EXPERTS = Seam("moe_train:Experts", {"swiglu": "moe_train.models.moe.experts:SwiGLUExperts"})
BALANCE_LOSSES = Seam(
    "moe_train:BalanceLoss",
    {
        "load": "moe_train.routing.balance:LoadLoss",
        "z": "moe_train.routing.balance:ZLoss",
        "importance": "moe_train.routing.balance:ImportanceLoss",
        "entropy": "moe_train.routing.balance:EntropyLoss",
    },
)
_FOR_TEXT = {
    "causal": "moe_train.objectives.causal:Causal",
    "distill": "moe_train.objectives.distill:Distill",
    "dpo": "moe_train.objectives.preference:DPO",
    "grpo": "moe_train.objectives.grpo:GRPO",
    "masked": "moe_train.objectives.masked:Masked",
    "denoise": "moe_train.objectives.denoise:Denoise",
}
_OF_EXTENSIONS_ALONE = {
    name: extension.path(part)
    for extension in EXTENSIONS
    for name, part in extension.objectives.items()
    if name not in _FOR_TEXT
}
OBJECTIVES = Seam("moe_train:Objective", _FOR_TEXT | _OF_EXTENSIONS_ALONE)
OPTIMIZERS = Seam(
    "torch.optim:Optimizer",
    {"adamw": "torch.optim:AdamW", "muon": "moe_train.optim.muon:Muon", "sgd": "torch.optim:SGD"},
)
CALLBACKS = Seam("moe_train:Callback")
REWARDS = Seam(
    None,
    {
        "exact": "moe_train.sampling.rewards.built_in:exact",
        "number": "moe_train.sampling.rewards.built_in:final_number",
        "json": "moe_train.sampling.rewards.built_in:equal_json",
    },
)

_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)", re.ASCII)
_REAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def _typed(value: Any) -> Any:
    """Turn text that reads as a number or a boolean into one. No schema types these arguments."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    if _REAL.fullmatch(value):
        return int(value) if _INTEGER.fullmatch(value) else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


Arguments = Annotated[dict[str, JsonValue], BeforeValidator(_typed)]


class PluginConfig(Section):
    model_config = ConfigDict(serialize_by_alias=True)

    args: Arguments = Field(default_factory=dict)
    """Keyword arguments of its constructor."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict | PluginConfig) else {"class": value}

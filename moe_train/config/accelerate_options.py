"""The options of `accelerate launch`, which reach a rank as environment variables."""

import os
from typing import Any

from moe_train.config.deepspeed_file import (
    DeepSpeedFile,
    DeepSpeedSource,
    read_deepspeed,
    read_unscreened,
)
from moe_train.config.deepspeed_keys import refuse
from moe_train.config.schema import Config
from moe_train.config.training import BY_DEVICE
from moe_train.config.tree import merge, nest
from moe_train.errors import UserError

_STAGE = "zero_optimization.stage"
_ACCUMULATION = "gradient_accumulation_steps"
_DEEPSPEED_KEYS = {
    "DEEPSPEED_ZERO_STAGE": (_STAGE, int),
    "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": ("zero_optimization.offload_optimizer.device", str),
    "DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("zero_optimization.offload_param.device", str),
    "GRADIENT_ACCUMULATION_STEPS": (_ACCUMULATION, int),
    "GRADIENT_CLIPPING": ("gradient_clipping", float),
}
_SHARD = "use FSDP, ZeRO or train.expert_parallel"
# By option: the values that a run follows, and what to do about another.
_REFUSED = {
    "use_megatron_lm": (["false"], "use --use_deepspeed"),
    "mixed_precision": (["no", "bf16", "fp16"], "use bf16 or fp16"),
    "dynamo_backend": (["no", "inductor"], "use inductor"),
    "fsdp_offload_params": (["false"], "to save memory, use --deepspeed zero3_offload"),
    "parallelism_config_tp_size": (["1"], _SHARD),
    "parallelism_config_cp_size": (["1"], "use train.sequence_parallel"),
    "parallelism_config_sp_size": (["1"], "use train.sequence_parallel"),
}
# These change speed and memory only. With the values that a run follows anyway.
_DROPPED = {
    "dynamo_mode": ["default"],
    "dynamo_use_fullgraph": ["false"],
    "dynamo_use_dynamic": ["false"],
    "parallelism_config_dp_replicate_size": ["1"],
    "fsdp_sharding_strategy": ["full_shard", "1"],
    "fsdp_reshard_after_forward": ["true", "full_shard", "1"],
    "fsdp_auto_wrap_policy": ["transformer_based_wrap"],
    "fsdp_activation_checkpointing_offload": ["false"],
    "fsdp_ignored_modules": [],
}


def check_accelerate() -> None:
    faults = [
        f"{name} is {value}, which is not supported; {advice}"
        for name, (followed, advice) in _REFUSED.items()
        if (value := _option(name)) and value not in followed
    ]
    refuse("accelerate's options", faults)


def asks_for(engine: str) -> bool:
    return _option(f"use_{engine}") == "true"


def accelerate_settings() -> dict[str, tuple[Any, str]]:
    """Return the config keys that Accelerate's options fix, each with its value and origin."""
    fixed: dict[str, tuple[Any, str]] = {}
    if (precision := _option("mixed_precision")) not in (None, "no"):
        fixed["train.precision"] = precision, "accelerate's --mixed_precision"
    if _option("dynamo_backend") == "inductor":
        fixed["train.compile"] = True, "accelerate's --dynamo_backend"
    if _option("fsdp_activation_checkpointing") == "true":
        fixed["train.activation_checkpointing"] = True, "accelerate's fsdp_activation_checkpointing"
    return fixed


def adopt_accelerate_precision(config: Config) -> None:
    """Replace an `auto` precision by fp32 if Accelerate passes `no`, which is also its default."""
    if _option("mixed_precision") == "no" and config.train.precision in BY_DEVICE:
        config.train.precision = "fp32"


def accelerate_notes(config: Config) -> list[str]:
    notes = []
    if _option("mixed_precision") == "no":
        notes.append(
            "accelerate's mixed_precision is no, and the run is in fp32; for mixed precision, "
            "pass --mixed_precision bf16"
            if config.train.precision == "fp32"
            else f"train.precision={config.train.precision} overrides accelerate's "
            "mixed_precision, which is no"
        )
    dropped = [name for name, usual in _DROPPED.items() if _option(name) not in (None, *usual)]
    if dropped:
        notes.append(f"ignoring accelerate's {', '.join(dropped)}: only speed and memory differ")
    return notes


def accelerate_deepspeed(source: DeepSpeedSource | None) -> DeepSpeedFile:
    """Return the DeepSpeed file with Accelerate's options added. They may not contradict it."""
    if path := _variable("DEEPSPEED_CONFIG_FILE"):
        if source is not None:
            raise UserError(f"both accelerate ({path}) and --deepspeed name a file; keep one")
        source = path
    given = None if source is None else read_unscreened(source)
    options = {
        key: parse(text)
        for variable, (key, parse) in _DEEPSPEED_KEYS.items()
        if (text := _variable(variable))
    }
    # `accelerate config` writes 1 by default. Alone, it would put a whole batch in one pass.
    sized = given and given.get("train_micro_batch_size_per_gpu")
    if options.get(_ACCUMULATION) == 1 and not sized:
        del options[_ACCUMULATION]
    settings = (given or read_unscreened("zero2")).settings  # Accelerate's default stage
    for key, value in options.items():
        if given and given.get(key) not in (None, value):
            raise UserError(
                f"accelerate sets {key} to {value}, but {given.name} says {given.get(key)}"
            )
        settings = merge(settings, nest(key, value))
    name = f"{given.name} with accelerate's options" if given else "accelerate's DeepSpeed options"
    return read_deepspeed(settings, name)


def _option(name: str) -> str | None:
    """Return an option's value in lower case, given its name in Accelerate's config file."""
    prefix = "" if name.startswith(("fsdp_", "parallelism_config_")) else "ACCELERATE_"
    if name.startswith("fsdp_") and not asks_for("fsdp"):
        return None
    value = _variable(name.upper(), prefix)
    return value and value.lower()


def _variable(name: str, prefix: str = "ACCELERATE_") -> str | None:
    value = os.environ.get(prefix + name, "")
    return None if value.lower() in ("", "none", "auto") else value

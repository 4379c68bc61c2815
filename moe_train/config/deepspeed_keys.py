"""Which DeepSpeed settings a run may use.

Only known ones pass. Some others, such as `round_robin_gradients`, move DeepSpeed's shards without
updating its map of them, and would silently corrupt gradients and checkpoints.
"""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from moe_train.errors import UserError

_ADVICE = {
    "scheduler": "set optim.schedule and optim.warmup_steps",
    "torch_autocast": "set train.precision",
    "amp": "set train.precision",
    "bfloat16": 'call it "bf16"',
    "expert_parallel": "it would replace the routers; set train.expert_parallel",
    "activation_checkpointing": "set train.activation_checkpointing",
}
_SECTIONS = ["bf16", "fp16", "optimizer", "zero_optimization", "data_types", "comms_logger"]
_TOP_LEVEL = [
    *_SECTIONS,
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "communication_data_type",
    "prescale_gradients",
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
]
_OFFLOADS = ["offload_optimizer", "offload_param"]
_ZERO = [
    *_OFFLOADS,
    "stage",
    "overlap_comm",
    "contiguous_gradients",
    "reduce_scatter",
    "reduce_bucket_size",
    "allgather_partitions",
    "allgather_bucket_size",
    "sub_group_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
    "stage3_model_persistence_threshold",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_gather_16bit_weights_on_model_save",
]


def check_settings(settings: Mapping[str, Any], name: str) -> None:
    for key, advice in _ADVICE.items():
        if _is_on(settings.get(key)):
            raise UserError(f'remove "{key}" from {name}: {advice}')
    _check_keys(settings, _TOP_LEVEL, _SECTIONS, "", name)
    check_zero_settings(settings, name)
    switches = [settings.get(key, {}).get("enabled", False) for key in ("bf16", "fp16")]
    if not all(isinstance(switch, bool) or switch == "auto" for switch in switches):
        raise UserError(f'bf16.enabled and fp16.enabled in {name} must be true, false or "auto"')
    if switches == [True, True]:
        raise UserError(f"{name} enables both bf16 and fp16; keep one")
    for key in ("gradient_accumulation_steps", "train_micro_batch_size_per_gpu"):
        count = settings.get(key, "auto")
        if count != "auto" and not (type(count) is int and count > 0):
            raise UserError(f'{key} in {name} must be "auto" or a whole number from 1')


def check_zero_settings(settings: Mapping[str, Any], name: str) -> None:
    zero = settings.get("zero_optimization", {})
    if not isinstance(zero, Mapping) or zero.get("stage", 0) not in (0, 1, 2, 3):
        raise UserError(f'zero_optimization in {name} needs a "stage" of 0, 1, 2 or 3')
    _check_keys(zero, _ZERO, _OFFLOADS, "zero_optimization.", name)
    for key in _OFFLOADS:
        prefix = f"zero_optimization.{key}."
        _check_keys(offload := zero.get(key, {}), ["device", "pin_memory"], [], prefix, name)
        if offload.get("device", "none") not in ("none", "cpu"):
            raise UserError(f'{prefix}device in {name} must be "cpu" or "none"')


def _check_keys(
    settings: Mapping[str, Any], known: list[str], sections: list[str], prefix: str, name: str
) -> None:
    for key, value in settings.items():
        if key in sections and not isinstance(value, Mapping):
            raise UserError(f"{prefix}{key} in {name} must be a JSON object, not {value!r}")
        if key not in known and not key.startswith("_") and _is_on(value):
            nearest = "".join(f", or write {k}" for k in get_close_matches(key, known, 1, 0.8))
            raise UserError(f"{prefix}{key} in {name} is not supported; remove it{nearest}")


def _is_on(value: Any) -> bool:
    return bool(value.get("enabled", value) if isinstance(value, Mapping) else value)

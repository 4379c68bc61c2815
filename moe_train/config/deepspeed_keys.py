"""What becomes of each key of a DeepSpeed file. A key that is not listed here is a misspelling."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from enum import Enum, auto
from typing import Any, NamedTuple

from moe_train.config.tree import Tree
from moe_train.errors import UserError


class Use(Enum):
    KEEP = auto()  # for DeepSpeed, or for the config
    OMIT = auto()  # it asks for what a run does anyway
    DROP = auto()  # with a note: it tunes speed or logging in a way that a run does not follow


class Refused(NamedTuple):
    """Unless it is switched off, or has one of the `harmless` values."""

    advice: str = "remove it"
    harmless: tuple[object, ...] = (None, False)

    def allows(self, value: Any) -> bool:
        return not _is_on(value) if isinstance(value, Mapping) else value in self.harmless


class Screened(NamedTuple):
    settings: Tree  # those that are kept
    dropped: list[str]
    faults: list[str]


def _keys(use: Use | Refused, names: str) -> Tree:
    return dict.fromkeys(names.split(), use)


_OFFLOAD = {
    **_keys(Use.KEEP, "device pin_memory"),
    **_keys(Use.DROP, "nvme_path buffer_count buffer_size max_in_cpu pipeline_read pipeline_write"),
    **_keys(Use.DROP, "fast_init ratio super_offload cpuadam_cores_perc"),
}
_STAGE3 = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance"
)
_ZERO = {
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    **_keys(Use.KEEP, "stage overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size"),
    **_keys(Use.KEEP, "allgather_partitions allgather_bucket_size sub_group_size"),
    **_keys(Use.KEEP, "use_multi_rank_bucket_allreduce memory_efficient_linear"),
    **{prefix + key: Use.KEEP for key in _STAGE3.split() for prefix in ("stage3_", "")},
    **_keys(Use.KEEP, "ignore_unused_parameters log_trace_cache_warnings"),
    # Checkpoints are ours, and an export always has the whole weights.
    **_keys(Use.OMIT, "stage3_gather_16bit_weights_on_model_save load_from_fp32_weights"),
    **_keys(
        Use.OMIT, "gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save"
    ),
    **_keys(Use.OMIT, "elastic_checkpoint pipeline_loading_checkpoint override_module_apply"),
    "compute_grad_norm": Use.OMIT,
    # Some of these move DeepSpeed's shards without updating its map of them. Passed on, they would
    # silently corrupt gradients and checkpoints.
    **_keys(Use.DROP, "round_robin_gradients parameter_alignment legacy_stage1"),
    **_keys(Use.DROP, "retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory"),
    **_keys(Use.DROP, "stage3_module_granularity_threshold module_granularity_threshold"),
    **_keys(Use.DROP, "stage3_use_all_reduce_for_fetch_params use_all_reduce_for_fetch_params"),
    **_keys(Use.DROP, "stage3_allgather_sequential allgather_sequential"),
    **_keys(Use.DROP, "leaf_module enable_sanity_checks cpu_offload_use_pin_memory"),
    "cpu_offload": Refused('write "offload_optimizer": {"device": "cpu"}'),
    "cpu_offload_param": Refused('write "offload_param": {"device": "cpu"}'),
    "zero_hpz_partition_size": Refused(harmless=(None, 0, 1)),
    "mics_shard_size": Refused(harmless=(None, 0, -1)),
    **_keys(Refused(), "zero_quantized_weights zero_quantized_nontrainable_weights zenflow reflow"),
    **_keys(
        Refused(), "zero_quantized_gradients zeropp_loco_param mics_hierarchical_params_gather"
    ),
}
_OPTIMIZER = {
    **_keys(Use.KEEP, "lr betas eps weight_decay momentum adam_w_mode"),
    **_keys(Use.OMIT, "torch_adam foreach fused"),
    **_keys(Refused(harmless=(True,)), "bias_correction fp32_optimizer_states"),
    **_keys(Refused("pass it in optim.args"), "amsgrad nesterov dampening"),
    "max_grad_norm": Refused("set gradient_clipping"),
}
_WARMUP = {
    **_keys(Use.KEEP, "warmup_num_steps warmup_type"),
    "last_batch_iteration": Refused("a resumed run finds its own place; remove it", (-1,)),
}
_SCHEDULERS = {
    "WarmupLR": _WARMUP | _keys(Use.KEEP, "warmup_min_lr warmup_max_lr"),
    "WarmupDecayLR": _WARMUP | _keys(Use.KEEP, "warmup_min_lr warmup_max_lr total_num_steps"),
    "WarmupCosineLR": _WARMUP | _keys(Use.KEEP, "warmup_min_ratio cos_min_ratio total_num_steps"),
}
_COMPILE = {
    **_keys(Use.KEEP, "enabled disable deepcompile backend"),
    **_keys(Use.DROP, "kwargs debug_log double_buffer symmetric_memory autoep_non_moe"),
    **_keys(Use.DROP, "free_activation free_activation_threshold offload_opt_states"),
    **_keys(Use.DROP, "offload_activation offload_activation_pin_memory offload_parameters"),
    **_keys(Use.DROP, "sync_before_reduce sync_after_reduce keep_int_input_tensors"),
    **_keys(Use.DROP, "sync_before_allgather sync_after_allgather keep_all_input_tensors"),
    "passes": Refused(harmless=(None, [])),
}
_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_FILE = {
    "zero_optimization": _ZERO,
    "optimizer": {"type": Use.KEEP, "params": _OPTIMIZER, "legacy_fusion": Use.OMIT},
    "compile": _COMPILE,
    "bf16": {
        **_keys(Use.KEEP, "enabled immediate_grad_update check_grad_overflow"),
        **_keys(Use.KEEP, "bf16_master_weights_and_grads bf16_optimizer_states"),
    },
    "fp16": {
        **_keys(Use.KEEP, "enabled auto_cast loss_scale initial_scale_power loss_scale_window"),
        **_keys(Use.KEEP, "hysteresis consecutive_hysteresis min_loss_scale"),
        "fp16_master_weights_and_grads": Use.KEEP,
    },
    "data_types": _keys(Use.KEEP, "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules"),
    "comms_logger": _keys(Use.KEEP, "enabled verbose prof_all prof_ops debug"),
    **dict.fromkeys(_BATCH, Use.KEEP),
    **_keys(Use.KEEP, "gradient_clipping communication_data_type prescale_gradients"),
    **_keys(Use.KEEP, "steps_per_print wall_clock_breakdown memory_breakdown dump_state"),
    **_keys(Use.KEEP, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    **_keys(Use.DROP, "comms_config monitor_config tensorboard wandb comet csv_monitor log_level"),
    **_keys(Use.DROP, "flops_profiler timers autotuning aio checkpoint nebula datastates"),
    **_keys(Use.DROP, "gradient_predivide_factor disable_allgather disable_python_gc"),
    **_keys(Use.DROP, "sparse_gradients graph_harvesting dataloader_drop_last"),
    **_keys(Use.DROP, "seq_parallel_communication_data_type use_data_before_expert_parallelism"),
    **_keys(Refused("set train.precision"), "torch_autocast amp"),
    "bfloat16": Refused('call it "bf16"'),
    "expert_parallel": Refused("it would replace the routers; set train.expert_parallel"),
    "activation_checkpointing": Refused("set train.activation_checkpointing"),
    "deterministic_mode": Refused("set train.deterministic"),
    "sequence_parallel_size": Refused("set train.sequence_parallel", harmless=(None, 0, 1)),
    "managed_gradient_accumulation": Refused(harmless=(True,)),
    "gradient_allreduce_op": Refused(harmless=(None, "mean")),
    **_keys(Refused(), "tensor_parallel pipeline hybrid_engine elasticity sparse_attention"),
    **_keys(Refused(), "compression_training quantize_training weight_quantization eigenvalue"),
    **_keys(Refused(), "data_efficiency curriculum_learning progressive_layer_drop"),
}


def screen_settings(settings: Mapping[str, Any], name: str) -> Screened:
    """Sort the settings into kept and dropped, and refuse all the unusable ones in one message."""
    found = _screen(settings, _FILE | _scheduler_keys(settings.get("scheduler")))
    refuse(name, [*found.faults, *_zero_faults(found.settings), *_value_faults(found.settings)])
    return found


def check_zero_settings(settings: Mapping[str, Any], name: str) -> None:
    """Refuse an existing engine's unusable ZeRO settings. It is too late to drop any."""
    zero = {"zero_optimization": settings.get("zero_optimization", {})}
    kept, dropped, faults = _screen(zero, _FILE)
    too_late = [f"{key} is not supported; remove it" for key in dropped]
    refuse(name, [*faults, *too_late, *_zero_faults(kept)])


def refuse(name: str, faults: list[str]) -> None:
    if len(faults) == 1:
        key, _, rest = faults[0].partition(" ")
        raise UserError(f"{key} in {name} {rest}")
    if faults:
        raise UserError("\n  ".join([f"cannot use {len(faults)} settings in {name}:", *faults]))


def _scheduler_keys(scheduler: Any) -> Tree:
    kind = str(scheduler.get("type")) if isinstance(scheduler, Mapping) else ""
    # With another type, that is the fault, and not each of its parameters.
    return {"scheduler": {"type": Use.KEEP, "params": _SCHEDULERS.get(kind, Use.KEEP)}}


def _screen(settings: Mapping[str, Any], table: Tree, prefix: str = "") -> Screened:
    kept: Tree = {}
    dropped: list[str] = []
    faults: list[str] = []
    for key, value in settings.items():
        use = table.get(key)
        path = f"{prefix}{key}"
        if use is None and not str(key).startswith("_"):  # which marks a comment
            nearest = "".join(f", or write {k}" for k in get_close_matches(str(key), table, 1, 0.8))
            faults.append(f"{path} is unknown; remove it{nearest}")
        elif isinstance(use, dict) and isinstance(value, Mapping):
            inner = _screen(value, use, f"{path}.")
            kept[key] = inner.settings
            dropped += inner.dropped
            faults += inner.faults
        elif isinstance(use, dict) and value is not None:
            faults.append(f"{path} must be a JSON object, not {value!r}")
        elif isinstance(use, Refused) and not use.allows(value):
            faults.append(f"{path} is not supported; {use.advice}")
        elif use is Use.DROP and value != "auto" and _is_on(value):
            dropped.append(path)
        elif use is Use.KEEP:
            kept[key] = value
    return Screened(kept, dropped, faults)


def _zero_faults(settings: Tree) -> Iterator[str]:
    zero = settings.get("zero_optimization", {})
    if zero.get("stage", 0) not in (0, 1, 2, 3):
        yield "zero_optimization.stage must be 0, 1, 2 or 3"
    for key in ("offload_optimizer", "offload_param"):
        if zero.get(key, {}).get("device", "none") not in ("none", "cpu", "auto"):
            yield f'zero_optimization.{key}.device must be "cpu" or "none"'


def _value_faults(settings: Tree) -> Iterator[str]:
    optimizer, scheduler, compiler, bf16, fp16 = (
        settings.get(key, {}) for key in ("optimizer", "scheduler", "compile", "bf16", "fp16")
    )
    switches = {
        "bf16.enabled": bf16.get("enabled", False),
        "fp16.enabled": fp16.get("enabled", False),
        "optimizer.params.adam_w_mode": optimizer.get("params", {}).get("adam_w_mode", True),
        **{f"compile.{key}": value for key, value in compiler.items() if key != "backend"},
    }
    for key, switch in switches.items():
        if not isinstance(switch, bool) and switch != "auto":
            yield f'{key} must be true, false or "auto"'
    if bf16.get("enabled") is fp16.get("enabled") is True:
        yield "bf16.enabled and fp16.enabled are both true; keep one"
    for key, value in settings.items():
        if key in _BATCH[1:] and value != "auto" and not (type(value) is int and value > 0):
            yield f'{key} must be "auto" or a whole number from 1'
        if value == "auto" and key not in (*_BATCH, "gradient_clipping") and "zero_" not in key:
            yield f'{key} cannot be "auto"; give it a value'
    if str(kind := optimizer.get("type", "adam")).lower() not in ("adam", "adamw", "sgd"):
        yield f"optimizer.type is {kind}; use AdamW or SGD"
    if scheduler and str(kind := scheduler.get("type")) not in _SCHEDULERS:
        yield f"scheduler.type is {kind}; use {', '.join(_SCHEDULERS)}, or set optim.schedule"
    if (backend := compiler.get("backend", "auto")) not in ("auto", "inductor"):
        yield f"compile.backend is {backend}, but train.compile uses inductor; remove it"


def _is_on(value: Any) -> bool:
    """Say whether a setting is on. A section without a switch is if anything in it is."""
    if not isinstance(value, Mapping):
        return bool(value)
    return bool(value["enabled"]) if "enabled" in value else any(map(_is_on, value.values()))

"""Every use of a name that DeepSpeed does not promise to keep. `setup.py` pins its version.

ZeRO 1 and 2 flatten a parameter group and give each rank one run of it. ZeRO 3 gives each rank an
equal run of every parameter, padded at the end.
"""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_train.engines.distributed.exchange import Exchange
from moe_train.engines.engine import Master
from moe_train.records import Shard


def warm_up() -> None:
    """Do the seconds of imports and probes that DeepSpeed puts off until an engine starts."""
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    if get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__  # noqa: B018


def prepare_start() -> None:
    # Or start-up spends a minute compiling a shared-memory op that gloo does not need.
    if get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(auto_mpi_discovery=False)


def zero3_partitioner(
    settings: dict[str, Any], spread: Mapping[Tensor, Exchange]
) -> Callable[[Tensor], None]:
    """Return a function that shards one parameter, so that the next can be allocated after it.

    Those that are `spread` over ranks already are sharded over their replicas only.
    """
    init = deepspeed.zero.Init(module=torch.nn.Module(), config_dict_or_path=settings)

    def shard(parameter: Any) -> None:
        if exchange := spread.get(parameter):
            parameter.ds_zero_placement_family = "autoep_expert"
            parameter.ds_zero_partition_group_name = expert_group_name(exchange.ep_size)
            parameter.ds_zero_partition_process_group = exchange.replicas
        init._convert_to_zero_parameters([parameter])

    return shard


def expert_group_name(size: int) -> str:
    return f"ep_size_{size}"


def expert_groups(size: int) -> tuple[ProcessGroup, ProcessGroup]:
    """Return the ranks that share out the experts with this one, and those with the same ones."""
    groups = deepspeed.utils.groups
    name = expert_group_name(size)
    groups._create_expert_and_data_parallel(size)
    return groups._get_expert_parallel_group(name), groups._get_expert_data_parallel_group(name)


def given_settings(engine: DeepSpeedEngine) -> dict[str, Any]:
    """Return the engine's settings as they were written, without DeepSpeed's defaults."""
    return dict(engine._config._param_dict)


def disable_clipping(engine: DeepSpeedEngine) -> None:
    """Keep DeepSpeed from clipping again after our step has, which by default it does at 1.0."""
    engine._config.gradient_clipping = 0.0
    if hasattr(engine.optimizer, "clip_grad"):
        engine.optimizer.clip_grad = 0.0


@torch.no_grad()
def undo_dummy_step(engine: DeepSpeedEngine) -> None:
    """Undo the step on zero gradients that DeepSpeed starts with, in 16 bits at stage 0.

    It decays the fp32 copies, and puts Adam's bias correction one step ahead.
    """
    if engine.global_steps or engine.micro_steps or not (copies := _stage0_copies(engine)):
        return
    state = engine.basic_optimizer.state
    moments = (v for kept in state.values() for v in kept.values() if torch.is_tensor(v) and v.ndim)
    if not any(moment.any() for moment in moments):  # or the user has loaded a state
        state.clear()
        for parameter, copy in copies.items():
            copy.copy_(parameter)


def loss_scale(engine: DeepSpeedEngine) -> float:
    return float(engine._get_optimizer_loss_scale()) if engine.fp16_enabled() else 1.0


def set_loss_scale(engine: DeepSpeedEngine, scale: float) -> None:
    if scaler := _loss_scaler(engine):
        scaler.cur_scale = scale


@contextmanager
def keeping_loss_scale(engine: DeepSpeedEngine) -> Iterator[None]:
    """Put the loss scale, and its count of good steps, back afterwards."""
    state = vars(scaler) if (scaler := _loss_scaler(engine)) else {}
    before = dict(state)
    yield
    state.update(before)


def _loss_scaler(engine: DeepSpeedEngine) -> Any:
    if not (engine.fp16_enabled() and engine.dynamic_loss_scale()):
        return None
    zero = engine.zero_optimization_stage()
    return engine.optimizer.loss_scaler if zero else engine.optimizer.loss_scale_config


def gradients(engine: DeepSpeedEngine) -> list[Shard]:
    stage = engine.zero_optimization_stage()
    shards = []
    if stage in (1, 2) and engine.zero_cpu_offload():
        engine.optimizer._wait_for_offload_copies()  # which DeepSpeed itself does only in `step`
    for name, parameter in _trained(engine):
        if stage == 3:
            start, length = _zero3_shard(engine, parameter)
            values, _ = engine.optimizer._get_fp32_grad_state_partition(parameter, False)
            shards.append(Shard(name, tuple(parameter.ds_shape), start, values[:length]))
        elif stage == 0 and parameter.grad is not None:
            shards.append(Shard(name, tuple(parameter.shape), 0, parameter.grad.view(-1)))
        elif stage and (mapping := parameter._hp_mapping) is not None:
            run = mapping.lp_fragment_address
            values = mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)
            if len(values) != run.numel:  # the fp32 accumulator of bf16 at stage 1 is whole
                values = values[run.start : run.start + run.numel]
            shards.append(Shard(name, tuple(parameter.shape), run.start, values))
    return shards


def masters(engine: DeepSpeedEngine) -> list[Master]:
    stage = engine.zero_optimization_stage()
    zero = engine.optimizer
    found = []
    copies = _stage0_copies(engine)
    for name, parameter in _trained(engine):
        if stage == 3:
            start, length = _zero3_shard(engine, parameter)
            group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            holder = zero.fp32_partitioned_groups_flat[group]
            shape = tuple(parameter.ds_shape)
            found.append(Master(name, shape, start, holder, slice(offset, offset + length)))
        elif stage == 0:
            holder = copies.get(parameter, parameter)
            found.append(Master(name, tuple(parameter.shape), 0, holder))
        elif (mapping := parameter._hp_mapping) is not None:
            holder = engine.basic_optimizer.param_groups[mapping.param_group_index]["params"][0]
            run = mapping.hp_fragment_address
            start = mapping.lp_fragment_address.start
            within = slice(run.start, run.start + run.numel)
            found.append(Master(name, tuple(parameter.shape), start, holder, within))
    return found


def frozen_weights(engine: DeepSpeedEngine) -> list[Shard]:
    """Return this rank's frozen weights, which have no fp32 copy. Only ZeRO-3 shards them."""
    shards = []
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad and engine.zero_optimization_stage() == 3:
            start, length = _zero3_shard(engine, parameter)
            values = parameter.ds_tensor[:length]
            shards.append(Shard(name, tuple(parameter.ds_shape), start, values))
        elif not parameter.requires_grad and parameter.numel():
            shards.append(Shard(name, tuple(parameter.shape), 0, parameter.data.view(-1)))
    return shards


@torch.no_grad()
def publish_weights(engine: DeepSpeedEngine) -> None:
    stage = engine.zero_optimization_stage()
    zero = engine.optimizer
    if stage == 3:
        zero._partition_all_parameters()
        for group in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        gather_persistent(engine)
    elif stage:
        zero.update_lp_params()
    for parameter, copy in _stage0_copies(engine).items():
        parameter.copy_(copy)


def gather_persistent(engine: DeepSpeedEngine) -> None:
    """Gather the small weights that ZeRO-3 keeps whole, which a skipped step leaves released.

    Otherwise code that reads one outside its module, as a loss does the output matrix, would add it
    to a trace of the modules' weights that is complete already.
    """
    if engine.zero_optimization_stage() == 3 and (small := engine.optimizer.persistent_parameters):
        small[0].all_gather(small)


def release_weights(engine: DeepSpeedEngine) -> None:
    """Release all of ZeRO-3's gathered weights, and drop its trace of the order of the modules.

    It learns that a loss reads the output matrix outside its module only if it finds the matrix
    released then. One that sampling has left gathered would be missing in backward.
    """
    coordinator = engine.optimizer._get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    engine.optimizer._partition_all_parameters()


def _trained(engine: DeepSpeedEngine) -> list[tuple[str, Any]]:
    return [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]


def _zero3_shard(engine: DeepSpeedEngine, parameter: Any) -> tuple[int, int]:
    """Return the start and length of this rank's shard, without its padding."""
    size = parameter.partition_numel()
    total = math.prod(parameter.ds_shape)
    start = min(total, size * engine.optimizer._get_param_partition_rank(parameter))
    return start, min(size, total - start)


def _stage0_copies(engine: DeepSpeedEngine) -> dict[Tensor, Tensor]:
    """Return the fp32 copies that the optimizer steps for 16-bit parameters, without ZeRO."""
    if engine.zero_optimization_stage() or engine.optimizer is engine.basic_optimizer:
        return {}
    groups = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
    return {p: copy for low, high in groups for p, copy in zip(low, high, strict=True)}


def count_micro_steps_anew(engine: Any) -> None:
    """Reset the count after a step, which may have had another number than the config says."""
    engine._is_gradient_accumulation_boundary = None
    engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()

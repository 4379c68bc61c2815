"""Fits a run to this machine's memory: refuses one that cannot fit, and sizes its micro-batch."""

import torch
from transformers import PreTrainedModel

from moe_train.config.batching import AUTO_MICRO_BATCH_TOKENS
from moe_train.config.layout import ranks_on_this_machine
from moe_train.config.schema import Config
from moe_train.config.tree import flatten
from moe_train.config.workload import Workload
from moe_train.engines.distributed.capacity import machine_memory, physical_memory, process_memory
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.memory.estimate import Memory, MemoryModel, ModelSizes
from moe_train.models.attention import attention_in_use

# Of a device's memory. The rest is for the estimate's error, fragmentation and workspaces.
SAFE_SHARE = 0.8
# Other programs share a CPU's memory, and the kernel kills a run that outgrows it without a word.
_CPU_SHARE = 0.5
_MOST_GPU_TOKENS = 65_536  # in a micro-batch
_SIZE_KEYS = (
    "model.hidden_size",
    "model.layers",
    "model.heads",
    "model.head_size",
    "model.mlp_size",
    "model.moe.experts",
    "model.moe.expert_size",
    "model.moe.shared_experts",
    "model.connections.mixer_size",
    "model.connections.predictor_size",
    "model.connections.rank",
    "train.lora.rank",
)


def check_memory(workload: Workload, model: PreTrainedModel, device: torch.device) -> None:
    """Refuse a run whose lower bound is more than the machine has. The model is still empty."""
    on_gpu = device.type == "cuda"
    workload = with_smallest_micro_batch(workload)
    bound = MemoryModel(workload, ModelSizes.of(model), on_gpu).lower_bound()
    on_host = bound.offloaded if on_gpu else bound.total
    ranks_here = min(ranks_on_this_machine(), workload.layout.ranks)
    limits = [
        (ranks_here * on_host, "this machine has, with swap,", machine_memory()),
        # Against one rank's need, since each may have a control group of its own.
        (on_host, "its container, job or ulimit allows", process_memory()),
    ]
    if on_gpu:
        gpu_memory = torch.cuda.get_device_properties(device).total_memory
        limits.append((bound.total, "the GPU has", gpu_memory))
    for needed, limited_by, capacity in limits:
        if needed > capacity:
            raise UserError(
                f"this run needs at least {needed / 1e9:,.1f} GB of memory, but {limited_by} "
                f"{capacity / 1e9:,.1f} GB. {_advice(workload, bound)}. `moe-train plan` "
                "estimates the memory under each parallelism strategy"
            )


def fit_micro_batch(workload: Workload, model: PreTrainedModel, ranks: Ranks) -> Workload:
    """Settle `train.micro_batch_size: auto` by the rank that has the least room."""
    if workload.config.train.micro_batch_size != "auto":
        return workload
    room = min(ranks.on_each(lambda: _room_on(ranks.device, workload.config)))
    sizes = ModelSizes.of(model)._replace(attention=attention_in_use(model))
    return with_largest_micro_batch(workload, sizes, room, on_gpu=ranks.device.type == "cuda")


def with_smallest_micro_batch(workload: Workload) -> Workload:
    """Return the workload with one sequence in a micro-batch, unless the user has given a size."""
    return Workload.of(workload.config, workload.layout, auto_tokens=1)


def with_largest_micro_batch(
    workload: Workload, sizes: ModelSizes, room: float, on_gpu: bool
) -> Workload:
    """Return the workload with the largest micro-batch that fits `room` bytes, or the smallest."""
    objective = workload.config.objective
    # The estimate knows nothing of what a frozen model or a user's own objective holds.
    is_modelled = objective.is_built_in and not objective.uses_frozen_model
    tokens = _MOST_GPU_TOKENS if on_gpu and is_modelled else AUTO_MICRO_BATCH_TOKENS
    while True:
        workload = Workload.of(workload.config, workload.layout, auto_tokens=tokens)
        needed = MemoryModel(workload.largest_stage(), sizes, on_gpu).estimate().total
        if needed <= room or workload.batching.micro_batch_size == 1:
            return workload
        tokens = workload.micro_batch_tokens - 1


def cpu_room(ranks_here: int) -> float:
    """Return the bytes that a CPU rank may fill. They go by all memory, so a resume agrees."""
    return _CPU_SHARE * physical_memory() / ranks_here


def _room_on(device: torch.device, config: Config) -> float:
    if device.type != "cuda":
        return cpu_room(ranks_on_this_machine())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # What is free changes from one start to the next, and the order of summation would with it.
    return SAFE_SHARE * (total if config.train.deterministic else free)


def _advice(workload: Workload, bound: Memory) -> str:
    config = workload.config
    if bound.activations > bound.weights + bound.offloaded:
        advice = (
            f"Most is activations: lower data.seq_len ({config.data.seq_len}) or "
            f"train.micro_batch_size ({workload.batching.micro_batch_size})"
        )
        if config.model.attention == "eager":
            advice += ", or set model.attention=sdpa"
        return advice
    remedies = ["shard it over more ranks with --deepspeed zero3"]
    if config.is_fine_tune:
        remedies.append("or train less of it with train.lora.rank and model.quantize")
    else:
        remedies.append(f"or lower one of {_sizes_that_matter(config)}")
    return f"Most is the model and its optimizer's state: {', '.join(remedies)}"


def _sizes_that_matter(config: Config) -> str:
    """Return the width, the depth, the experts' sizes, and any that the user has raised."""
    values = flatten(config.model_dump())
    defaults = flatten(Config().model_dump())
    given = flatten(config.given())
    shown = {"model.hidden_size", "model.layers"}
    if config.model.moe.experts:
        shown |= {"model.moe.experts", "model.moe.expert_size"}
    shown |= {key for key in _SIZE_KEYS if key in given and values[key] > defaults[key]}
    return ", ".join(f"{key} ({values[key]})" for key in _SIZE_KEYS if key in shown)

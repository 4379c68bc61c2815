"""`train.micro_batch_size: auto`: the largest that fits the device's memory."""

import torch
from transformers import PreTrainedModel

from moe_train.config.batching import AUTO_MICRO_BATCH_TOKENS, plan_batching
from moe_train.config.layout import ranks_on_this_machine
from moe_train.config.workload import Workload
from moe_train.engines.distributed.capacity import physical_memory
from moe_train.engines.distributed.ranks import Ranks
from moe_train.models.attention import attention_in_use
from moe_train.training.memory import SAFE_SHARE, Sizes, estimate_memory

_MOST_GPU_TOKENS = 65_536
# Other programs share a CPU's memory, and the kernel kills a run that outgrows it without a word.
_CPU_SHARE = 0.5


def fit_micro_batch(workload: Workload, model: PreTrainedModel, ranks: Ranks) -> Workload:
    """By the rank that has the least room. The model is still empty."""
    if workload.config.train.micro_batch_size != "auto":
        return workload
    room = min(ranks.on_each(lambda: _room_on(ranks.device, workload)))
    sizes = Sizes.of(model)._replace(attention=attention_in_use(model))
    return with_largest_micro_batch(workload, sizes, room, on_gpu=ranks.device.type == "cuda")


def _room_on(device: torch.device, workload: Workload) -> float:
    if device.type != "cuda":
        return cpu_room(ranks_on_this_machine())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # What is free changes from one start to the next, and the order of summation would with it.
    return SAFE_SHARE * (total if workload.config.train.deterministic else free)


def cpu_room(ranks_here: int) -> float:
    """The bytes that a CPU rank may fill. They go by all memory, so a resume finds the same."""
    return _CPU_SHARE * physical_memory() / ranks_here


def with_largest_micro_batch(
    workload: Workload, sizes: Sizes, room: float, on_gpu: bool
) -> Workload:
    """Give the job the largest micro-batch that fits in so many bytes, or else one sequence."""
    # The estimate knows nothing of what a frozen model or a user's own objective holds.
    is_known = (
        workload.config.objective.is_built_in and not workload.config.objective.uses_frozen_model
    )
    tokens = _MOST_GPU_TOKENS if on_gpu and is_known else AUTO_MICRO_BATCH_TOKENS
    while True:
        workload = workload._replace(
            batching=plan_batching(workload.config, workload.layout.ranks, tokens)
        )
        needed = estimate_memory(workload.largest_stage(), sizes, on_gpu).total
        if workload.batching.micro_batch_size == 1 or needed <= room:
            return workload
        tokens = workload.micro_batch_tokens - 1

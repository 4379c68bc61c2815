"""Settles `model.offload=auto` and `train.micro_batch_size=auto`, for a run and for `plan`."""

import torch
from transformers import PreTrainedModel

from moe_train.config.batching import AUTO_MICRO_BATCH_TOKENS
from moe_train.config.fields import Offload
from moe_train.config.layout import ranks_on_this_machine
from moe_train.config.workload import Workload
from moe_train.engines.distributed.capacity import physical_memory, room_for_a_copy
from moe_train.engines.distributed.ranks import Ranks
from moe_train.memory.device import SAFE_SHARE, WORKABLE_SHARE, Device, Memory
from moe_train.memory.estimate import MemoryModel
from moe_train.memory.sizes import ModelSizes
from moe_train.models.attention import attention_in_use

# Other programs share a CPU's memory, and the kernel kills a run that outgrows it without a word.
_CPU_SHARE = 0.5
_MOST_GPU_TOKENS = 65_536  # in a micro-batch


def fit_workload(workload: Workload, model: PreTrainedModel, ranks: Ranks) -> Workload:
    """Settle a run's offload and micro-batch by the rank that has the least room."""
    # What is free changes from one start to the next, and the order of summation would with it.
    counts_free = not workload.config.train.deterministic
    devices = ranks.on_each(lambda: this_device(ranks.device, counts_free))
    device = Device(
        ranks.device.type,
        gpu_memory=min(each.gpu_memory for each in devices),
        host_memory=min(each.host_memory for each in devices),
        ranks_per_node=max(each.ranks_per_node for each in devices),
    )
    sizes = ModelSizes.of(model)._replace(attention=attention_in_use(model))
    return fitted(workload, sizes, device)


def inference_offload(model: PreTrainedModel, device: torch.device, is_mapped: bool) -> Offload:
    """Return the fastest place for the weights of an empty model that only runs forward.

    Args:
        is_mapped: without offload, a CPU would have views of their files, and not a copy.
    """
    here = this_device(device, counts_free=True)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    if not here.is_gpu:
        room = here.host_memory if is_mapped else room_for_a_copy()
        return "none" if weights <= SAFE_SHARE * room else "disk"
    if weights <= SAFE_SHARE * here.gpu_memory:
        return "none"
    experts = ModelSizes.of(model).frozen_experts.nbytes(4)
    return "cpu" if experts <= SAFE_SHARE * here.host_memory else "disk"


def this_device(device: torch.device, counts_free: bool = False) -> Device:
    """Describe a device of this machine. Of a GPU's memory, all counts or only what is free."""
    here = Device(
        device.type, host_memory=physical_memory(), ranks_per_node=ranks_on_this_machine()
    )
    if not here.is_gpu:
        return here
    if not counts_free:
        return here._replace(gpu_memory=torch.cuda.get_device_properties(device).total_memory)
    torch.cuda.empty_cache()
    return here._replace(gpu_memory=torch.cuda.mem_get_info(device)[0])


def fitted(workload: Workload, sizes: ModelSizes, device: Device) -> Workload:
    """Return the workload with the fastest offload that fits, and then the largest micro-batch."""
    workload = with_fastest_offload(workload, sizes, device)
    if workload.config.train.micro_batch_size != "auto" or device.memory is None:
        return workload
    objective = workload.config.objective
    # The estimate knows nothing of what a frozen model or a user's own objective holds.
    is_modelled = objective.is_built_in and not objective.uses_frozen_model
    tokens = _MOST_GPU_TOKENS if device.is_gpu and is_modelled else AUTO_MICRO_BATCH_TOKENS
    workload = workload.with_micro_batch(tokens)
    least, memory = _least(workload, sizes, device)
    if not _leaves_room(memory, device):
        return least
    while not _leaves_room(peak_of(workload, sizes, device), device):
        workload = workload.with_micro_batch(workload.micro_batch_tokens - 1)
    return workload


def with_fastest_offload(workload: Workload, sizes: ModelSizes, device: Device) -> Workload:
    """Return the workload with the first offload that fits, or else the one that comes closest."""
    choices = [workload._replace(offload=each) for each in workload.offload_choices(device.is_gpu)]
    if len(choices) == 1:
        return choices[0]

    def excess(choice: Workload) -> float:
        return max(WORKABLE_SHARE, device.share(least_memory(choice, sizes, device)))

    return min(choices, key=excess)


def least_memory(workload: Workload, sizes: ModelSizes, device: Device) -> Memory:
    """Return the estimate with the micro-batch that needs least, among those that `auto` allows."""
    return _least(workload, sizes, device)[1]


def peak_of(workload: Workload, sizes: ModelSizes, device: Device) -> Memory:
    """Return the estimate for the stage that needs most."""
    return MemoryModel(workload.largest_stage(), sizes, device).estimate()


def _least(workload: Workload, sizes: ModelSizes, device: Device) -> tuple[Workload, Memory]:
    """Return the smallest micro-batch, or this one if gradient accumulation would take more."""
    peaks = [
        (each, peak_of(each, sizes, device)) for each in (workload.with_micro_batch(1), workload)
    ]
    return min(peaks, key=lambda peak: peak[1].total)


def _leaves_room(memory: Memory, device: Device) -> bool:
    """Return whether an `auto` micro-batch may take that much."""
    if device.is_gpu:
        return memory.total <= SAFE_SHARE * device.gpu_memory
    # The kernel takes the pages of files back before it kills anything.
    own = memory.host - memory.mapped
    return own <= _CPU_SHARE * device.host_memory and device.share(memory) <= WORKABLE_SHARE

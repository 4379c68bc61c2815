"""Refuses a run that cannot fit, and tells one that runs out of memory what to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from moe_train.config.tree import Tree
from moe_train.config.workload import Workload
from moe_train.engines.distributed.capacity import machine_memory, process_memory
from moe_train.errors import UserError, is_out_of_memory
from moe_train.memory.device import WORKABLE_SHARE, Device
from moe_train.memory.estimate import MemoryModel
from moe_train.memory.fitting import peak_of, this_device
from moe_train.memory.sizes import ModelSizes
from moe_train.training.search.settings import Setting, SettingSearch
from moe_train.training.search.traffic import Links
from moe_train.training.search.variants import Variants

if TYPE_CHECKING:  # it imports this module
    from moe_train.training.plan import ModelPlan

_AFTER_A_FAILURE = 0.8  # of the estimate that has proved too low, for the advised setting


def check_memory(
    plan: "ModelPlan", workload: Workload, model: PreTrainedModel, device: torch.device
) -> None:
    """Refuse a run whose lower bound is more than the machine has. The model is still empty."""
    here = this_device(device)
    sizes = ModelSizes.of(model)
    smallest = workload.largest_stage().with_micro_batch(1)
    for offload in workload.offload_choices(here.is_gpu):
        shortfall = _shortfall(smallest._replace(offload=offload), sizes, here)
        if shortfall is None:
            return
    setting = _search(plan, here, _settled(workload)).best()
    if setting.advice:
        advice = f"finds no setting that fits. {_last_resort(setting)}"
    elif setting.changes:
        advice = f"finds that it fits with {_changes(setting)}"
    else:  # the data has made the model larger, as by its vocabulary
        advice = "shows what takes the memory, but knows nothing of the data"
    raise UserError(f"{shortfall}. `moe-train plan` {advice}")


@contextmanager
def advising_on_memory(
    plan: "ModelPlan", model: PreTrainedModel, device: torch.device
) -> Iterator[None]:
    """Add advice to an out-of-memory error, as a note, so that the error keeps its type."""
    sizes = ModelSizes.of(model)  # while the model is whole
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            error.add_note(_advice_after_failure(plan, sizes, this_device(device)))
        raise


def _shortfall(workload: Workload, sizes: ModelSizes, device: Device) -> str | None:
    """Return which limit the workload's lower bound exceeds, if any."""
    bound = MemoryModel(workload, sizes, device).lower_bound()
    on_host = bound.host - bound.mapped
    ranks_here = min(device.ranks_per_node, workload.layout.ranks)
    limits = [
        (on_host, "this machine has, with swap,", machine_memory()),
        # Against one rank's need, since each may have a control group of its own.
        (on_host / ranks_here, "its container, job or ulimit allows", process_memory()),
        (bound.total, "the GPU has", device.gpu_memory),
    ]
    for needed, limited_by, capacity in limits:
        if needed > capacity:
            return (
                f"this run needs at least {needed / 1e9:,.1f} GB of memory, but {limited_by} "
                f"{capacity / 1e9:,.1f} GB"
            )
    return None


def _advice_after_failure(plan: "ModelPlan", sizes: ModelSizes, device: Device) -> str:
    """Search as for a device that is too small for the run, whatever the estimate said of it."""
    workload = plan.workload
    peak = peak_of(workload, sizes, device)
    if device.is_gpu:
        smaller = _AFTER_A_FAILURE * peak.total / WORKABLE_SHARE
        device = device._replace(gpu_memory=min(device.gpu_memory, smaller))
    else:  # no setting shrinks the processes themselves
        ranks_here = min(device.ranks_per_node, workload.layout.ranks)
        processes = ranks_here * MemoryModel(workload, sizes, device).process_bytes
        smaller = (processes + _AFTER_A_FAILURE * (peak.host - processes)) / WORKABLE_SHARE
        device = device._replace(host_memory=min(device.host_memory, smaller))
    settled = _settled(workload) | {"train.micro_batch_size": workload.batching.micro_batch_size}
    if workload.offload != "none":
        settled["model.offload"] = workload.offload
    setting = _search(plan, device, settled).best(most=WORKABLE_SHARE)
    if setting.advice is None:
        return f"Try {_changes(setting)}."
    return f"No setting needs a fifth less. {_last_resort(setting)}."


def _search(plan: "ModelPlan", device: Device, settled: Tree) -> SettingSearch:
    layout = plan.workload.layout
    return SettingSearch(
        Variants(plan, device, settled),
        device,
        Links(device.ranks_per_node),
        asked=plan.request.layers.config(),
        own=layout if layout.deepspeed or layout.fsdp else None,
    )


def _settled(workload: Workload) -> Tree:
    """Return the keys that the data may have decided."""
    config = workload.config
    return {"data.seq_len": config.data.seq_len, "train.batch_size": config.train.batch_size}


def _changes(setting: Setting) -> str:
    return " ".join(map(str, setting.changes))


def _last_resort(setting: Setting) -> str:
    changes = f"With {_changes(setting)}, the" if setting.changes else "The"
    largest = next(iter(setting.uses.device))
    return (
        f"{changes} estimate is {setting.memory.total / 1e9:,.1f} GB a rank, of which the largest "
        f"part is {largest}. {setting.advice}"
    )

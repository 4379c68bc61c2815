"""Engines as a user builds them around a module."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support.models import weights_of

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
LAYOUTS = {
    "ddp": "ddp",
    "fsdp": "fsdp",
    "zero0": {"stage": 0},
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero2_offload": {"stage": 2, **OFFLOAD},
    "zero3": {"stage": 3, "stage3_param_persistence_threshold": 20},
    "zero3_offload": {"stage": 3, **OFFLOAD},
}


def wrap(model, zero, accumulation, blocks=(), optimizer=None, **settings):
    """The wrapped model, the optimizer to pass, and a function that gathers the weights."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if zero == "fsdp":
        for module in (*blocks, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1)
    if zero == "fsdp":
        return model, optimizer, lambda: {n: p.full_tensor() for n, p in model.named_parameters()}
    if zero == "ddp":
        return (
            torch.nn.parallel.DistributedDataParallel(model),
            optimizer,
            lambda: weights_of(model),
        )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": {"reduce_bucket_size": 2000, **zero},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **settings,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def gather():
        if not zero["stage"]:
            return weights_of(model)
        full = deepspeed.utils.safe_get_full_fp32_param
        return {name: full(parameter).clone() for name, parameter in model.named_parameters()}

    return engine, None, gather

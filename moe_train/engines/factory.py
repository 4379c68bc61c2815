"""Chooses the engine: for a run's parallelism strategy, or for a model that a user wrapped."""

import os
import sys
from collections.abc import Callable

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from transformers import PreTrainedModel

from moe_train.config.workload import Workload
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine
from moe_train.engines.fsdp import FsdpEngine, group_by_mesh, shard_with_fsdp
from moe_train.engines.plain import PlainEngine
from moe_train.errors import TrainingError
from moe_train.models.builder import allocate
from moe_train.records import DTYPES

_WRAPPERS = DistributedDataParallel, DataParallel, FSDPModule, FullyShardedDataParallel


def as_engine(model: nn.Module, optimizer: Optimizer | None) -> Engine:
    deepspeed = sys.modules.get("deepspeed")  # slow to import, and loaded if an engine exists
    if deepspeed and isinstance(model, deepspeed.DeepSpeedEngine):
        from moe_train.engines.zero.engine import DeepSpeedEngine

        return DeepSpeedEngine(model)
    if optimizer is None:
        raise ValueError("a module that is not a DeepSpeed engine needs an optimizer")
    if isinstance(model, FSDPModule):
        return FsdpEngine(model, optimizer)
    engine = PlainEngine(model, optimizer)
    if hidden := [type(m) for m in engine.model.modules() if isinstance(m, _WRAPPERS)]:
        raise TypeError(
            f"cannot work through the {hidden[0].__name__} in this model; give DDP, the root of "
            "fully_shard or a DeepSpeed engine as the outermost module, and compile inside it"
        )
    return engine


def start_engine(
    model: PreTrainedModel,
    make_optimizer: Callable[[nn.Module], Optimizer],
    workload: Workload,
    ranks: Ranks,
) -> Engine:
    """Lay an empty model out, with memory for this rank's part. The caller fills in the weights."""
    engine = _lay_out(model, make_optimizer, workload, ranks)
    if (parts := workload.batching.parts) > 1:
        engine.sequence_group = dist.new_subgroups(parts)[0]
    return engine


def _lay_out(
    model: PreTrainedModel,
    make_optimizer: Callable[[nn.Module], Optimizer],
    workload: Workload,
    ranks: Ranks,
) -> Engine:
    train = workload.config.train
    if settings := workload.deepspeed_settings(on_gpu=ranks.device.type == "cuda"):
        os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
        os.environ.setdefault("LOCAL_RANK", "0")
        from moe_train.engines.zero.engine import start_deepspeed

        return start_deepspeed(model, make_optimizer, settings, train.expert_parallel, ranks.device)
    if workload.layout.fsdp:
        narrow = workload.gathers_16_bits(on_gpu=ranks.device.type == "cuda")
        gathered = DTYPES[train.precision] if narrow else None
        shard_with_fsdp(model, ranks, gathered, train.expert_parallel)
        return FsdpEngine(model, group_by_mesh(make_optimizer(model)))
    allocate(model, ranks.device)
    in_buckets = ranks.size > 1 and workload.batching.accumulation > 1
    engine = PlainEngine(_prepare_with_accelerate(model, ranks), make_optimizer(model), in_buckets)
    if engine.ranks.size != ranks.size:
        raise TrainingError(
            f"{ranks.size} ranks were started, but Accelerate would train them apart; "
            "start them with torchrun"
        )
    return engine


def _prepare_with_accelerate(model: nn.Module, ranks: Ranks) -> nn.Module:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(
        cpu=ranks.device.type == "cpu",
        mixed_precision="no",  # the step handles it
        dynamo_backend="no",
        kwargs_handlers=[ddp],
    )
    prepared: nn.Module = accelerator.prepare_model(model)
    return prepared

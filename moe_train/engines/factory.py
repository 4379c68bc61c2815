"""Chooses the engine: for a run's layout, or for a model that a user has wrapped."""

import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from moe_train.config.tree import flatten
from moe_train.engines.engine import Engine
from moe_train.engines.plain import PlainEngine
from moe_train.engines.ranks import Ranks
from moe_train.models.building import allocate


def as_engine(model: nn.Module, optimizer: Optimizer | None) -> Engine:
    deepspeed = sys.modules.get("deepspeed")  # slow to import, and loaded if an engine exists
    if deepspeed and isinstance(model, deepspeed.DeepSpeedEngine):
        from moe_train.engines.deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine(model)
    if optimizer is None:
        raise ValueError("a module that is not a DeepSpeed engine needs an optimizer")
    return PlainEngine(model, optimizer)


def start_engine(
    model: nn.Module,
    make_optimizer: Callable[[nn.Module], Optimizer],
    deepspeed_settings: dict[str, Any] | None,
    ranks: Ranks,
) -> Engine:
    """Give an empty model memory and an optimizer. The caller fills in the weights."""
    allocate(model, ranks.device)
    if deepspeed_settings is None:
        return PlainEngine(_prepare_with_accelerate(model, ranks), make_optimizer(model))
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    from moe_train.engines.deepspeed_engine import start_deepspeed

    return start_deepspeed(model, make_optimizer(model), deepspeed_settings)


def describe_engine(deepspeed_settings: dict[str, Any] | None, ranks: Ranks) -> str:
    if deepspeed_settings is None:
        return "Accelerate, DDP" if ranks.size > 1 else "Accelerate, one process"
    settings = flatten(deepspeed_settings)
    offload = settings.get("zero_optimization.offload_optimizer.device", "none") != "none"
    stage = settings.get("zero_optimization.stage", 0)
    return f"DeepSpeed ZeRO-{stage}" + (" with optimizer offload" if offload else "")


def _prepare_with_accelerate(model: nn.Module, ranks: Ranks) -> nn.Module:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    # The step handles precision. Every rank moves the buffers alike, so none need sending.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    accelerator = Accelerator(
        cpu=ranks.device.type == "cpu",
        mixed_precision="no",
        dynamo_backend="no",
        kwargs_handlers=[ddp],
    )
    prepared: nn.Module = accelerator.prepare_model(model)
    return prepared

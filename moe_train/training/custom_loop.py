"""`moe_train.train_step`: the step, for a model and a loop of the user's own."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from moe_train.config.fields import Precision
from moe_train.config.routing import BalanceConfig
from moe_train.config.validation import validate
from moe_train.engines.engine import Engine
from moe_train.engines.factory import as_engine
from moe_train.engines.fsdp import FsdpEngine
from moe_train.engines.plain import PlainEngine
from moe_train.models.hf.delta_net import fuse_delta_nets
from moe_train.models.hf.layer import adopt_layers
from moe_train.objectives.own_model import CountFunction, LossFunction, objective_for
from moe_train.records import DTYPES, StepResult
from moe_train.training.precision import LossScale
from moe_train.training.step import StepSettings, probe_documents, run_step


def train_step(
    model: nn.Module,
    batches: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    optimizer: Optimizer | None = None,
    loss: LossFunction | None = None,
    *,
    count: CountFunction | None = None,
    lr: float | None = None,
    clip: float | None = None,
    component_clip: Mapping[str, float] | None = None,
    balance: BalanceConfig | Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    loss_scale: LossScale | None = None,
) -> StepResult:
    """Take one optimizer step from your own loop. Call it on every rank.

    Args:
        model: any module, alone or inside DDP, FSDP2 or a DeepSpeed engine.
        batches: this rank's micro-batches, or just one. Each has `input_ids`, and may have
            `labels`, `attention_mask` and `position_ids`, with transformers' meanings, and
            other keys. If one rank's have `position_ids`, all must: the first such step tries a
            transformers model on two tiny batches, to see whether it keeps documents apart.
        optimizer: not needed with a DeepSpeed engine, which has its own.
        loss: `loss(model, batch)` gives a micro-batch's mean loss. By default it is the next
            token's cross-entropy.
        count: `count(batch)` gives the number of terms in that mean. By default its labels',
            or else its `targets` that are not negative.
        lr: the learning rate to give every parameter group. By default they keep their own.
        clip: threshold for the whole gradient's norm; 0 is off. By default the DeepSpeed
            engine's `gradient_clipping` if it has one, else 1.0.
        component_clip: thresholds for single components, applied first.
        balance: the config's `balance` section, or some of its keys.
        precision: autocast fp32 weights to `bf16` or `fp16`. By default the weights' own dtype.
        loss_scale: for `fp16` without DeepSpeed's own scaling; pass the same one at every step.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"train_step takes a torch module; got {type(model).__name__}")
    adopt_layers(model)
    fuse_delta_nets(model)
    if precision not in (None, *DTYPES):
        raise ValueError(f"precision must be one of {list(DTYPES)}, not {precision!r}")
    engine = as_engine(model, optimizer)
    if optimizer and isinstance(engine, PlainEngine | FsdpEngine):
        _check_all_stepped(model, optimizer)
    clip = _settled_clip(clip, engine)
    if precision == "fp16" and engine.dtype == torch.float32 and loss_scale is None:
        raise ValueError("fp16 gradients underflow without loss_scale=moe_train.LossScale()")

    train = {"clip": clip, "component_clip": dict(component_clip or {})}
    config = validate({"balance": dict(balance or {}), "train": train})
    objective = objective_for(engine.model, config, loss, count)
    micro_batches = [batches] if isinstance(batches, Mapping) else list(batches)
    if not micro_batches:
        raise ValueError("a step needs at least one micro-batch")
    engine.check_micro_batches(len(micro_batches))
    settings = StepSettings(
        balance=config.balance,
        lr=lr,
        clip=config.train.clip,
        component_clip=config.train.component_clip,
        precision=precision,
        loss_scale=loss_scale,
    )
    if any("position_ids" in batch for batch in micro_batches):
        probe_documents(engine, precision)
    engine.model.train()
    return run_step(engine, objective, list(map(objective.read, micro_batches)), settings)


def _settled_clip(clip: float | None, engine: Engine) -> float:
    if clip is None:
        return 1.0 if engine.clip is None else engine.clip
    if engine.clip not in (None, clip):
        raise ValueError(f"clip is {clip}, but the engine's gradient_clipping is {engine.clip}")
    return clip


def _check_all_stepped(model: nn.Module, optimizer: Optimizer) -> None:
    stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    missing = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter not in stepped
    ]
    if missing:
        raise ValueError(
            f"the optimizer lacks {len(missing)} trainable parameter(s), such as {missing[0]}; "
            "build it after changing the model, or freeze them with requires_grad_(False)"
        )

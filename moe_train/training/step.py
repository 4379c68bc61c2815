"""One training step, the same for every model and engine."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_train.config.fields import Precision
from moe_train.config.routing import BalanceConfig
from moe_train.config.validation import validate
from moe_train.data.packing import as_batch
from moe_train.engines.engine import Engine
from moe_train.engines.factory import as_engine
from moe_train.models.builder import not_causal
from moe_train.models.hf.layer import check_bias_rate
from moe_train.models.moe.routed_layer import routing_context
from moe_train.objectives.causal import Causal
from moe_train.objectives.objective import Objective, mean_loss
from moe_train.optim.muon import Muon
from moe_train.records import Batch, StepResult
from moe_train.training.clipping import clip_factors, scale_gradients, with_total
from moe_train.training.controllers import update_controllers
from moe_train.training.losses import loss_sums
from moe_train.training.precision import LossScale, autocast
from moe_train.training.totals import count, measure


class StepSettings(NamedTuple):
    objective: Objective
    balance: BalanceConfig
    lr: float | None
    clip: float
    component_clip: Mapping[Any, float]
    precision: Precision | None
    loss_scale: LossScale | None


def run_step(engine: Engine, batches: list[Batch], settings: StepSettings) -> StepResult:
    objective, balance, lr, clip, component_clip, precision, loss_scale = settings
    anatomy, device = engine.anatomy, engine.ranks.device
    scale = loss_scale.scale if loss_scale else 1.0

    # Every sum is divided by its count over the whole global batch, so the split cannot matter.
    batches = [objective.prepare(batch).to(device) for batch in batches]
    counts = count(objective, batches, engine.ranks)
    terms, tokens = counts.terms, counts.tokens.clamp_min(1)
    parts = []
    for number, batch in enumerate(batches):
        with (
            engine.micro_step(number + 1, len(batches)),
            routing_context(anatomy.layers, batch, counts.first_rows[number]) as contexts,
        ):
            compute = partial(loss_sums, engine, objective, balance, contexts)
            sums = engine.forward(autocast(precision, engine.dtype, device)(compute), batch)
            engine.backward((mean_loss(sums.objective, terms) + sums.penalty / tokens) * scale)
        parts.append(sums)

    gradients = engine.gradients()
    step = measure(engine, parts, gradients, counts, scale * engine.gradient_scale)
    factors = clip_factors(step.norms, clip, component_clip)
    lr = engine.learning_rate(lr)
    if step.finite:
        unscaled = {name: factor / scale for name, factor in factors.items()}
        scale_gradients(gradients, anatomy.components, unscaled)
        if isinstance(engine.optimizer, Muon):
            engine.optimizer.step_matrices(engine, gradients, lr)
    applied = engine.step(apply=step.finite)

    if loss_scale:
        loss_scale.update(applied)
    if applied and anatomy.layers:
        update_controllers(anatomy, step.sums, balance.bias_rate)
    clipped = {name: norm * factors[name] for name, norm in step.norms.items()}
    norms = with_total(step.norms), with_total(clipped)
    return StepResult(
        step.loss,
        step.aux,
        step.tokens,
        lr,
        applied,
        *norms,
        step.routing,
        step.paths,
        step.block_norms,
        objective.metrics("train", step.sums.tallies),
    )


def train_step(
    model: nn.Module,
    batches: Mapping[str, Tensor] | Iterable[Mapping[str, Tensor]],
    optimizer: Optimizer | None = None,
    *,
    lr: float | None = None,
    clip: float | None = None,
    component_clip: Mapping[str, float] | None = None,
    balance: BalanceConfig | Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    loss_scale: LossScale | None = None,
) -> StepResult:
    """Take one optimizer step from your own loop. Call it on every rank.

    Args:
        model: a transformers causal LM, alone or inside DDP, FSDP2 or a DeepSpeed engine.
        batches: this rank's micro-batches, or just one. Each has `input_ids`, and may have
            `labels`, `attention_mask` and `position_ids`, with transformers' meanings.
        optimizer: not needed with a DeepSpeed engine, which has its own.
        lr: the learning rate for this step. By default the optimizer keeps its own.
        clip: threshold for the whole gradient's norm; 0 is off. By default the DeepSpeed
            engine's `gradient_clipping` if it has one, else 1.0.
        component_clip: thresholds for single components, applied first.
        balance: the config's `balance` section, or some of its keys.
        precision: autocast fp32 weights to `bf16` or `fp16`. By default the weights' own dtype.
        loss_scale: for `fp16` without DeepSpeed's own scaling; pass the same one at every step.
    """
    engine = as_engine(model, optimizer)
    if obstacle := not_causal(engine.model.config):
        raise ValueError(f"train_step predicts next tokens, but {obstacle}; use moe_train.train")
    if clip is None:
        clip = 1.0 if engine.clip is None else engine.clip
    elif engine.clip not in (None, clip):
        raise ValueError(f"clip is {clip}, but the engine's gradient_clipping is {engine.clip}")
    if precision == "fp16" and engine.dtype == torch.float32 and loss_scale is None:
        raise ValueError("fp16 gradients underflow without loss_scale=moe_train.LossScale()")
    train = {"clip": clip, "component_clip": dict(component_clip or {})}
    config = validate({"balance": dict(balance or {}), "train": train})
    check_bias_rate(engine.anatomy.layers, config.balance.bias_rate)
    micro_batches = (
        [as_batch(batches)] if isinstance(batches, Mapping) else [*map(as_batch, batches)]
    )
    if not micro_batches:
        raise ValueError("a step needs at least one micro-batch")
    settings = StepSettings(
        Causal(config, engine.model.config),
        config.balance,
        lr,
        config.train.clip,
        config.train.component_clip,
        precision,
        loss_scale,
    )
    engine.model.train()
    return run_step(engine, micro_batches, settings)

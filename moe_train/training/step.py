"""One training step, the same for every model and engine."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch

from moe_train.config.fields import Precision
from moe_train.config.routing import BalanceConfig
from moe_train.config.schema import Config
from moe_train.diagnostics.gradients import with_total
from moe_train.diagnostics.totals import Sums, measure
from moe_train.engines.engine import Engine
from moe_train.models.finetune.lora import draw_dropout
from moe_train.models.isolation import probe_isolation, text_model_in
from moe_train.models.moe.auxiliary import CUT_OFF, Balancer
from moe_train.models.moe.routed_layer import routing_context
from moe_train.objectives.objective import Objective, mean_loss, outcome_of
from moe_train.optim.matrices import MatrixOptimizer
from moe_train.optim.schedules import learning_rate
from moe_train.records import DTYPES, Batch, Shard, StepResult
from moe_train.routing.context import RoutingContext
from moe_train.training.clipping import clip_factors, scale_gradients
from moe_train.training.counts import global_counts
from moe_train.training.eval_passes import EvalPasses
from moe_train.training.precision import LossScale, autocast, precision_at


class StepSettings(NamedTuple):
    balance: BalanceConfig
    lr: float | None  # None leaves the optimizer's as it is
    clip: float
    component_clip: Mapping[Any, float]
    precision: Precision | None  # None computes in the weights' dtype
    loss_scale: LossScale | None


def step_settings(
    config: Config, step: int, steps: int, engine: Engine, loss_scale: LossScale
) -> StepSettings:
    """Return the settings that a config gives one step of a run of `steps`."""
    precision = precision_at(config.train, step)
    # With fp16 weights, DeepSpeed scales the loss itself.
    needs_scaling = precision == "fp16" and engine.dtype == torch.float32
    return StepSettings(
        balance=config.balance,
        lr=learning_rate(config.optim, step, steps),
        clip=config.train.clip,
        component_clip=config.train.component_clip,
        precision=precision,
        loss_scale=loss_scale if needs_scaling else None,
    )


def run_step(
    engine: Engine,
    objective: Objective,
    batches: list[Batch],
    settings: StepSettings,
    see_clipped: Callable[[list[Shard]], None] | None = None,
) -> StepResult:
    """Accumulate the gradients of this rank's micro-batches, clip them, and update the weights.

    Args:
        see_clipped: is shown this rank's gradients between clipping and the update.
    """
    anatomy = engine.anatomy
    device = engine.ranks.device
    dtype = _compute_dtype(engine, settings.precision)
    scale = settings.loss_scale.scale if settings.loss_scale else 1.0
    balancer = Balancer(anatomy.layers, settings.balance)

    draw_dropout(engine.model, objective.config, objective.step, device)
    batches = prepare_batches(engine, objective, batches)
    # Every sum is divided by its count over the whole global batch, so the split cannot matter.
    counts = global_counts(objective, batches, engine.ranks)
    traffic = engine.count_traffic()
    all_sums = []
    for index, batch in enumerate(batches):
        with (
            engine.micro_step(index + 1, len(batches)),
            routing_context(anatomy.layers, batch, counts.first_rows[index]) as contexts,
        ):
            forward = partial(_forward_sums, engine.model, objective, balancer, contexts)
            mixed_precision = autocast(settings.precision, engine.dtype, device)
            sums = engine.forward(mixed_precision(forward), batch)
            loss = mean_loss(sums.loss, counts.terms) + sums.routing.penalty / counts.tokens
            engine.backward(loss * scale)
        all_sums.append(sums)

    gradients = engine.gradients()
    gradient_scale = scale * engine.gradient_scale
    result, totals, routing = measure(engine, all_sums, gradients, gradient_scale, traffic)
    factors = clip_factors(result.grad_norms, settings.clip, settings.component_clip)
    lr = engine.learning_rate(settings.lr)
    if result.applied:
        unscaling_factors = {name: factor / scale for name, factor in factors.items()}
        scale_gradients(gradients, anatomy.components, unscaling_factors)
        if see_clipped:
            see_clipped(gradients)
        if isinstance(engine.optimizer, MatrixOptimizer):
            engine.optimizer.step_matrices(engine, gradients, lr, dtype)
    applied = engine.step(apply=result.applied)

    if settings.loss_scale:
        settings.loss_scale.update(applied)
    if applied:
        balancer.update(routing)
    clipped_norms = {name: result.grad_norms[name] * factor for name, factor in factors.items()}
    return result._replace(
        lr=lr,
        applied=applied,
        dtype=dtype,
        clipped_norms=with_total(clipped_norms),
        figures=objective.metrics("train", totals.tallies, totals.terms),
    )


def prepare_batches(engine: Engine, objective: Objective, batches: list[Batch]) -> list[Batch]:
    """Return this rank's positions of the batches, on the device, as the model is to see them."""
    prepared = objective.prepare_apart(engine.model, batches, engine.ranks.max)
    return [engine.own_part(batch.to(engine.ranks.device)) for batch in prepared]


def probe_documents(engine: Engine, precision: Precision | None) -> None:
    """Find how the model's packed documents can be kept apart, before its first step."""
    model = text_model_in(engine.model)
    if model is not None:
        is_fp32 = _compute_dtype(engine, precision) == torch.float32
        probe_isolation(model, EvalPasses(engine, precision).observe, is_fp32, engine.ranks.max)


def loss_scale_state(loss_scale: LossScale, engine: Engine) -> dict[str, Any]:
    """Return the loss scale in force, for a checkpoint. With fp16 weights it is the engine's."""
    if engine.dtype == torch.float16:
        return asdict(LossScale(engine.gradient_scale))
    return asdict(loss_scale)


def restore_loss_scale(state: Mapping[str, Any], engine: Engine) -> LossScale:
    """Return a checkpoint's loss scale, and give it to an engine that scales the loss itself."""
    loss_scale = LossScale(**state)
    if engine.dtype == torch.float16:
        engine.restore_gradient_scale(loss_scale.scale)
    return loss_scale


def _compute_dtype(engine: Engine, precision: Precision | None) -> torch.dtype:
    return DTYPES[precision] if precision else engine.dtype


def _forward_sums(
    model: Any,
    objective: Objective,
    balancer: Balancer,
    contexts: list[RoutingContext],
    batch: Batch,
) -> Sums:
    """Run one micro-batch's forward pass, and return its losses and statistics as sums."""
    loss, tallies, penalties = outcome_of(objective, model, batch)
    lengths = batch.valid.sum(1)
    routing = balancer.sums(contexts, lengths, penalties)
    if balancer.is_cut_off(contexts):
        raise ValueError(CUT_OFF)
    return Sums(loss, objective.count(batch), lengths.sum(), routing, tallies)

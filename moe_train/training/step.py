"""One training step, the same for every model and engine."""

from collections.abc import Callable, Mapping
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
from moe_train.training.counts import count
from moe_train.training.precision import LossScale, autocast, precision_at


class StepSettings(NamedTuple):
    balance: BalanceConfig
    lr: float | None
    clip: float
    component_clip: Mapping[Any, float]
    precision: Precision | None
    loss_scale: LossScale | None


def step_settings(
    config: Config, step: int, steps: int, engine: Engine, loss_scale: LossScale
) -> StepSettings:
    train, precision = config.train, precision_at(config.train, step)
    # With fp16 weights, the scaling is DeepSpeed's.
    scale = loss_scale if precision == "fp16" and engine.dtype == torch.float32 else None
    lr = learning_rate(config.optim, step, steps)
    return StepSettings(config.balance, lr, train.clip, train.component_clip, precision, scale)


def probe_documents(engine: Engine, precision: Precision | None) -> None:
    """Find how the model's packed documents can be kept apart, before its first step."""
    device, dtype = engine.ranks.device, DTYPES[precision] if precision else engine.dtype

    def observe(compute: Callable[[Batch], Any], batch: Batch) -> Any:
        with engine.evaluating():
            cast = autocast(precision, engine.dtype, device)
            return engine.forward(cast(compute), batch.to(device))

    if (model := text_model_in(engine.model)) is not None:
        probe_isolation(model, observe, dtype == torch.float32, engine.ranks.max)


def run_step(
    engine: Engine,
    objective: Objective,
    batches: list[Batch],
    settings: StepSettings,
    see_clipped: Callable[[list[Shard]], None] = lambda _: None,
) -> StepResult:
    balance, lr, clip, component_clip, precision, loss_scale = settings
    anatomy, device = engine.anatomy, engine.ranks.device
    dtype = DTYPES[precision] if precision else engine.dtype
    balancer, scale = Balancer(anatomy.layers, balance), loss_scale.scale if loss_scale else 1.0

    draw_dropout(engine.model, objective.config, objective.step, device)
    # Every sum is divided by its count over the whole global batch, so the split cannot matter.
    batches = objective.prepare_apart(engine.model, batches, engine.ranks.max)
    batches = [engine.own_part(batch.to(device)) for batch in batches]
    terms, tokens, first_rows = count(objective, batches, engine.ranks)
    parts, traffic = [], engine.count_traffic()
    for number, batch in enumerate(batches):
        with (
            engine.micro_step(number + 1, len(batches)),
            routing_context(anatomy.layers, batch, first_rows[number]) as contexts,
        ):
            compute = partial(_sums, engine.model, objective, balancer, contexts)
            sums = engine.forward(autocast(precision, engine.dtype, device)(compute), batch)
            engine.backward((mean_loss(sums.loss, terms) + sums.routing.penalty / tokens) * scale)
        parts.append(sums)

    gradients = engine.gradients()
    scaled = scale * engine.gradient_scale
    result, totals, routing = measure(engine, parts, gradients, scaled, traffic)
    factors, lr = clip_factors(result.grad_norms, clip, component_clip), engine.learning_rate(lr)
    if result.applied:
        scale_gradients(gradients, anatomy.components, {k: f / scale for k, f in factors.items()})
        see_clipped(gradients)
        if isinstance(engine.optimizer, MatrixOptimizer):
            engine.optimizer.step_matrices(engine, gradients, lr, dtype)
    applied = engine.step(apply=result.applied)

    if loss_scale:
        loss_scale.update(applied)
    if applied:
        balancer.update(routing)
    return result._replace(
        lr=lr,
        applied=applied,
        dtype=dtype,
        clipped_norms=with_total({k: result.grad_norms[k] * f for k, f in factors.items()}),
        figures=objective.metrics("train", totals.tallies, totals.terms),
    )


def _sums(
    model: Any,
    objective: Objective,
    balancer: Balancer,
    contexts: list[RoutingContext],
    batch: Batch,
) -> Sums:
    """One micro-batch's forward pass."""
    loss, tallies, penalties = outcome_of(objective, model, batch)
    lengths = batch.valid.sum(1)
    routing = balancer.sums(contexts, lengths, penalties)
    if balancer.is_cut_off(contexts):
        raise ValueError(CUT_OFF)
    return Sums(loss, objective.count(batch), lengths.sum(), routing, tallies)

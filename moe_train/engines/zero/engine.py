"""A DeepSpeed engine, at any ZeRO stage."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from moe_train.config.deepspeed_keys import check_zero_settings
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine, Master
from moe_train.engines.zero import expert_parallel, private
from moe_train.errors import UserError
from moe_train.models.builder import allocate
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.patching import replaced
from moe_train.records import Shard


class DeepSpeedEngine(Engine):
    def __init__(self, engine: deepspeed.DeepSpeedEngine) -> None:
        if engine.basic_optimizer is None:
            raise ValueError("the DeepSpeed engine has no optimizer; give deepspeed.initialize one")
        check_zero_settings(private.given_settings(engine), "the engine's config")
        ranks = Ranks.of_process_group(engine.device)
        super().__init__(engine, engine.module, engine.basic_optimizer, ranks)
        self._engine = engine

    def check_micro_batches(self, count: int) -> None:
        if count != (expected := self._engine.gradient_accumulation_steps()):
            raise ValueError(
                f"got {count} micro-batch(es), but the engine's gradient_accumulation_steps is "
                f"{expected}"
            )

    @contextmanager
    def micro_step(self, number: int, of: int) -> Iterator[None]:
        if of != self._engine.gradient_accumulation_steps():  # as when documents are regrouped
            self._engine.set_gradient_accumulation_boundary(number == of)
        private.undo_dummy_step(self._engine)
        yield
        if number < of:
            self._engine.step()  # only counts the micro-batch

    def backward(self, loss: Tensor) -> None:
        # At stage 0, DeepSpeed's step divides by a loss scale that its backward leaves out.
        scale = 1.0 if self._engine.zero_optimization_stage() else self.gradient_scale
        self._engine.backward(loss * (self.ranks.size * scale), scale_wrt_gas=False)

    def gradients(self) -> list[Shard]:
        return [self.in_whole(shard) for shard in private.gradients(self._engine)]

    def step(self, apply: bool) -> bool:
        private.disable_clipping(self._engine)
        # Only the engine's step clears its buffers. To skip, let it run around an idle optimizer.
        with nullcontext() if apply else replaced(self.optimizer, "step", lambda *_, **__: None):
            self._engine.step()
        private.count_micro_steps_anew(self._engine)
        if not self._engine.was_step_applied():
            private.gather_persistent(self._engine)
            return False
        return apply

    @property
    def shards_weights(self) -> bool:
        return bool(self._engine.zero_optimization_stage() == 3)

    @property
    def is_accumulating(self) -> bool:
        return not self._engine.is_gradient_accumulation_boundary()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        with super().rehearsing(), private.keeping_loss_scale(self._engine):
            yield

    def masters(self) -> list[Master]:
        return [self.in_whole(master) for master in private.masters(self._engine)]

    def weights(self) -> list[Shard]:
        return [*super().weights(), *map(self.in_whole, private.frozen_weights(self._engine))]

    def publish_weights(self) -> None:
        private.publish_weights(self._engine)

    def forget_direct_calls(self) -> None:
        if self.shards_weights:
            private.release_weights(self._engine)

    def owns(self, name: str) -> bool:
        stage = self._engine.zero_optimization_stage()
        if stage == 3 or (stage and name not in self.frozen):
            return True
        experts = self._spread.get(name)
        return self.ranks.is_first if experts is None else experts.replicas.rank() == 0

    @property
    def gradient_scale(self) -> float:
        return private.loss_scale(self._engine)

    def restore_gradient_scale(self, scale: float) -> None:
        private.set_loss_scale(self._engine, scale)

    @property
    def clip(self) -> float | None:
        return private.given_settings(self._engine).get("gradient_clipping")


def start_deepspeed(
    model: PreTrainedModel,
    make_optimizer: Callable[[nn.Module], Optimizer],
    settings: dict[str, Any],
    expert_ranks: int,
    device: torch.device,
) -> DeepSpeedEngine:
    private.prepare_start()
    # About DeepSpeed's use of torch, which no user of ours can change.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    try:
        stage = deepspeed.DeepSpeedConfig(settings).zero_optimization_stage
    except (ValueError, TypeError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
        raise UserError(f"DeepSpeed refuses its settings: {error}") from error
    if expert_ranks > 1:
        expert_parallel.spread(model, expert_ranks, stage)
    if stage == 3 and not model.get_input_embeddings().weight.requires_grad:
        model.enable_input_require_grads()  # ZeRO-3 times a module's backward by its inputs'
    for layer in moe_layers(model):
        if not layer.stack.is_called:  # each rank may call its parts more or less
            deepspeed.utils.set_z3_leaf_module(layer.stack.holder, True)
    optimizer = make_optimizer(model)  # while the parameters still have their shapes
    # As DeepSpeed will have them, so that the device never holds the whole model in fp32.
    dtype = torch.bfloat16 if settings["bf16"]["enabled"] else None
    dtype = torch.float16 if settings["fp16"]["enabled"] else dtype
    spread = expert_parallel.spread_parameters(model)
    shard = private.zero3_partitioner(settings, spread) if stage == 3 else None
    allocate(model, device, dtype, shard)
    if spread and stage < 3:
        expert_parallel.group_expert_parameters(model, optimizer)
    try:
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    except AssertionError as error:  # its way of refusing a combination
        raise UserError(f"DeepSpeed refuses its settings: {error}") from error
    return DeepSpeedEngine(engine)

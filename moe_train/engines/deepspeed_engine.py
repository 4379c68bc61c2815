"""A DeepSpeed engine, at any ZeRO stage."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_train.engines import deepspeed_private as private
from moe_train.engines.engine import Engine, Master, replaced
from moe_train.engines.ranks import Ranks
from moe_train.errors import UserError
from moe_train.records import Shard


class DeepSpeedEngine(Engine):
    def __init__(self, engine: deepspeed.DeepSpeedEngine) -> None:
        if engine.basic_optimizer is None:
            raise ValueError("the DeepSpeed engine has no optimizer; give deepspeed.initialize one")
        ranks = Ranks.of_process_group(engine.device)
        super().__init__(engine, engine.module, engine.basic_optimizer, ranks)
        self._engine = engine
        private.disable_clipping(engine)

    @contextmanager
    def micro_step(self, number: int, of: int) -> Iterator[None]:
        if of != (expected := self._engine.gradient_accumulation_steps()):
            raise ValueError(
                f"got {of} micro-batch(es), but the engine's gradient_accumulation_steps is "
                f"{expected}"
            )
        yield
        if number < of:
            self._engine.step()  # only counts the micro-batch

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss * self.ranks.size, scale_wrt_gas=False)

    def gradients(self) -> list[Shard]:
        return private.gradients(self._engine)

    def step(self, apply: bool) -> bool:
        # Only the engine's step clears its buffers. To skip, let it run around an idle optimizer.
        with nullcontext() if apply else replaced(self.optimizer, "step", lambda *_, **__: None):
            self._engine.step()
        return apply and bool(self._engine.was_step_applied())

    def masters(self) -> list[Master]:
        return private.masters(self._engine)

    def publish_weights(self) -> None:
        private.publish_weights(self._engine)

    def owns(self, name: str) -> bool:
        return bool(self._engine.zero_optimization_stage()) or self.ranks.is_first

    @property
    def gradient_scale(self) -> float:
        return private.loss_scale(self._engine)

    @property
    def clip(self) -> float | None:
        return private.configured_clip(self._engine)


def start_deepspeed(
    model: nn.Module, optimizer: Optimizer, settings: dict[str, Any]
) -> DeepSpeedEngine:
    private.prepare_start()
    try:
        deepspeed.DeepSpeedConfig(settings)
    except (ValueError, AssertionError, deepspeed.DeepSpeedConfigError) as error:
        raise UserError(f"DeepSpeed refuses its settings: {error}") from error
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    return DeepSpeedEngine(engine)

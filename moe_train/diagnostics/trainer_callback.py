"""`moe_train.RoutingCallback`: the same diagnostics under transformers' Trainer and TRL."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from moe_train.config.routing import BalanceConfig
from moe_train.config.validation import validate
from moe_train.diagnostics.inspection import Inspection
from moe_train.diagnostics.monitor import Reporter
from moe_train.diagnostics.observer import Observer
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.fsdp import FsdpEngine
from moe_train.engines.plain import PlainEngine
from moe_train.models.hf.layer import observe_layers
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.patching import calling_instance
from moe_train.records import StepResult
from moe_train.tracking.status import Alarm

logger = logging.getLogger(__name__)

_BASELINE = "moe_train.baseline"  # its key in the Trainer's state, which a checkpoint holds


class RoutingCallback(TrainerCallback):
    """Adds routing metrics to the Trainer's logs, raises alarms, and moves the routers' state.

    Args:
        bias_rate: of the selection bias. By default the `balance.bias_rate` that one of our models
            was built with, and else 0.
        diag_steps: first steps that print `[diag]` lines.
        by_layer: also log each layer's metrics.
        alarms: the config's section of that name, or some of its keys.
        pretrained: judge the routers against how they began, and log their drift. By default,
            if they came from `from_pretrained`.
    """

    def __init__(
        self,
        bias_rate: float | None = None,
        *,
        diag_steps: int = 10,
        by_layer: bool = True,
        alarms: Mapping[str, Any] | None = None,
        pretrained: bool | None = None,
    ) -> None:
        sections = {"balance": {"bias_rate": bias_rate or 0}, "alarms": dict(alarms or {})}
        self._config = validate({"log": {"diag_steps": diag_steps}, **sections})
        self._bias_rate = bias_rate
        self._by_layer = by_layer
        self._pretrained = pretrained
        self._observer: Observer | None = None
        self._metrics: dict[str, float] = {}
        self._loss: float | None = None  # that the Trainer has logged, and no alarm has seen
        self.result: StepResult | None = None  # of the last step
        self.alarms: list[Alarm] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if args.n_gpu > 1:
            raise ValueError("RoutingCallback needs a process for each GPU; start it with torchrun")
        self.on_train_end()  # in case an error ended the last one
        self._go_first()
        observe_layers(model)
        kind = FsdpEngine if isinstance(model, FSDPModule) else PlainEngine
        engine = kind(model, torch.optim.SGD(model.parameters()))  # nothing steps that
        if args.world_size > 1:  # the Trainer keeps its DDP or DeepSpeed wrapper to itself
            engine.ranks = Ranks.of_process_group(args.device)
        hidden = args.deepspeed_plugin or (args.fsdp and kind is PlainEngine)
        self._has_gradients = not hidden
        if hidden and engine.ranks.is_first:
            logger.warning("under DeepSpeed or FSDP1, a callback sees no gradient norms")
        config = getattr(model, "config", None)
        balance = config.balance_config() if isinstance(config, RoutedConfig) else BalanceConfig()
        self._steers = not hasattr(model, "peft_config")
        if self._bias_rate and not self._steers:
            raise ValueError("a peft adapter is saved without the selection bias; drop bias_rate")
        if self._bias_rate is not None:
            balance.bias_rate = self._bias_rate
        self._observer = Observer(engine, balance)
        self._reporter = Reporter(engine, self._config, True, self._pretrained)
        if state.global_step:
            self._reporter.watch.restore_baseline(state.stateful_callbacks.get(_BASELINE))
        self.alarms = self._reporter.watch.alarms

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._observer
        early = state.global_step < self._config.log.diag_steps
        self._observer.inspection = Inspection({}, {}) if early else None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._observer
        result, sums = self._observer.take(self._loss or 0.0, self._has_gradients)
        if result.applied and self._steers:
            self._observer.balancer.update(sums)
        del result.aux["total"]  # the model and the Trainer decide the weights
        dtype = torch.float16 if args.fp16 else result.dtype
        self.result = result._replace(grad_norms={}, clipped_norms=result.grad_norms, dtype=dtype)
        step = state.global_step + 1
        has_loss = self._loss is not None
        self._loss = None
        self._metrics = self._reporter.report(
            step, self.result, self._observer.inspection, has_loss
        )
        self._metrics.pop("train/loss", None)
        if baseline := self._reporter.watch.baseline:
            state.stateful_callbacks[_BASELINE] = baseline.state()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" not in logs or self.result is None:
            return
        self._loss = float(logs["loss"])
        clipped = self.result.clipped_norms
        metrics = {k: v for k, v in self._metrics.items() if self._by_layer or "/layer_" not in k}
        if clipped.get("total") and "grad_norm" in logs:  # clipping scaled all components alike
            factor = float(logs["grad_norm"]) / clipped["total"]
            metrics |= {f"grad/{name}": norm * factor for name, norm in clipped.items()}
        logs.update(metrics)
        state.log_history[-1].update(metrics)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._observer:
            self._observer.close()
        self._observer = None

    def _go_first(self) -> None:
        """Move ahead of the `report_to` integrations, or they would log without our metrics."""
        handler = calling_instance(CallbackHandler)
        if handler is None:
            logger.warning("the routing metrics may miss the integrations in report_to")
            return
        handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)

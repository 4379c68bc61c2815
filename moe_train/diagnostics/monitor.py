"""`moe_train.Monitor`: the early-step print-outs, the metrics and the alarms, in any loop."""

import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_train.arguments import type_checked
from moe_train.config.routing import PathsConfig
from moe_train.config.schema import Config
from moe_train.config.validation import validate
from moe_train.diagnostics.alarms import Watch, news_of
from moe_train.diagnostics.inspection import Inspection, diagnostic_lines, inspect, opening_of
from moe_train.diagnostics.metrics import step_metrics
from moe_train.diagnostics.observer import Observer
from moe_train.diagnostics.remedies import Routers
from moe_train.engines.engine import Engine
from moe_train.engines.factory import as_engine
from moe_train.files import user_path
from moe_train.models.hf.layer import observe_layers
from moe_train.models.moe.auxiliary import CUT_OFF
from moe_train.models.moe.drop_in import MoE
from moe_train.records import StepResult
from moe_train.tracking.console import Console, step_figures
from moe_train.tracking.metrics_log import MetricsLog
from moe_train.tracking.status import Alarm


class Reporter:
    """Turns each step's result into print-outs, alarms and named metrics."""

    def __init__(
        self, engine: Engine, config: Config, console: bool, pretrained: bool | None
    ) -> None:
        layers = engine.anatomy.layers
        paths = next((x.path_router.paths for x in layers if x.path_router), PathsConfig())
        self._is_trained = _was_loaded(engine) if pretrained is None else pretrained
        routers = Routers.of(engine, self._is_trained, config.balance)
        self.watch = Watch(config.alarms, [x.config for x in layers], paths, routers=routers)
        self.console = Console(quiet=not (console and engine.ranks.is_first))

    def report(
        self, step: int, result: StepResult, inspection: Inspection | None, has_loss: bool
    ) -> dict[str, float]:
        for line in diagnostic_lines(result, inspection, self._is_trained) if inspection else ():
            self.console.line("diag", f"{step}  {line}")
        for alarm in self.watch.observe(step, result, has_loss):
            self.console.line("alarm", f"{step}  {news_of(alarm)}")
        unknown = {
            "train/perplexity": True,  # since the loss may be any
            "train/loss": not has_loss,
            "train/lr": math.isnan(result.lr),
        }
        metrics = {k: v for k, v in step_metrics(result).items() if not unknown.get(k)}
        return metrics | self.watch.metrics(result)


def _was_loaded(engine: Engine) -> bool:
    """Return whether the routers came with a model that has a hub id or a folder."""
    named = any(isinstance(m, PreTrainedModel) and m.name_or_path for m in engine.model.modules())
    return named and not any(isinstance(layer, MoE) for layer in engine.anatomy.layers)


class Monitor:
    """Shows what a model's routers do. Make one on every rank, and call `step` once for each step.

    Args:
        model: a module with MoE layers, as you call it: alone, or in DDP, FSDP2 or DeepSpeed.
        every: steps between logged metrics.
        diag_steps: first steps that are all logged, with `[diag]` lines.
        console: print those, the metrics and the alarms.
        file: a JSON Lines file to append the metrics to.
        mlflow: log the metrics and the alarms to MLflow's active run.
        balance, alarms: the config's sections of those names, or some of their keys.
        pretrained: judge the routers against how they began, and log their drift. By default,
            if they came from `from_pretrained`.
    """

    @type_checked
    def __init__(
        self,
        model: nn.Module,
        *,
        every: int = 10,
        diag_steps: int = 10,
        console: bool = True,
        file: str | os.PathLike[str] | None = None,
        mlflow: bool = False,
        balance: Mapping[str, Any] | None = None,
        alarms: Mapping[str, Any] | None = None,
        pretrained: bool | None = None,
    ) -> None:
        sections = {"balance": dict(balance or {}), "alarms": dict(alarms or {})}
        config = validate({"log": {"every": every, "diag_steps": diag_steps}, **sections})
        if config.balance.bias_rate or config.balance.scope != "sequence":
            raise ValueError(
                "Monitor moves no router's state; give bias_rate and scope to train_step"
            )
        observe_layers(model)
        engine = as_engine(model, torch.optim.SGD(model.parameters()))  # nothing steps that
        self._log = config.log
        self._reporter = Reporter(engine, config, console, pretrained)
        self._file = MetricsLog(user_path(file)) if file and engine.ranks.is_first else None
        self._mlflow = None
        if mlflow and engine.ranks.is_first:
            from moe_train.tracking.mlflow_active import ActiveRun

            self._mlflow = ActiveRun()
        self._observer = Observer(engine, config.balance)
        self._added_aux = False
        self._go_to(0)

    @property
    def alarms(self) -> list[Alarm]:
        """All the alarms that have been raised."""
        return self._reporter.watch.alarms

    def aux_loss(self) -> Tensor:
        """Return the last forward pass's weighted auxiliary losses, to add to your mean loss."""
        if self._observer.last is None:
            raise RuntimeError(
                "aux_loss follows a call of the module itself in training mode, outside train_step"
            )
        if self._observer.has_aux_loss:
            raise RuntimeError("the model's loss already has its auxiliary losses; add no more")
        contexts, sums = self._observer.last
        self._added_aux = True
        if self._observer.balancer.is_cut_off(contexts):
            raise ValueError(CUT_OFF)
        return sums.routing.penalty / sums.tokens.clamp_min(1)

    def step(self, outcome: StepResult | Tensor | float | None = None) -> dict[str, float]:
        """Return the step's metrics, over all ranks.

        Give it the result of `train_step`. In a loop without that, give it this rank's loss, after
        the last backward pass and before clipping and the optimizer's step.
        """
        step = self.steps + 1
        observer = self._observer
        result = outcome if isinstance(outcome, StepResult) else self._measure(outcome)
        self._add_output_logits(result.dtype)
        metrics = self._reporter.report(step, result, observer.inspection, outcome is not None)
        if step <= self._log.diag_steps or step % self._log.every == 0:
            self._reporter.console.line("step", f"{step}  {step_figures(metrics)}")
            if self._file:
                self._file.write(step, metrics)
            if self._mlflow:
                self._mlflow.log(step, metrics, self.alarms)
        self._go_to(step)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "watch": self._reporter.watch.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reporter.watch.restore(state["watch"])
        self._go_to(state["steps"])

    def close(self) -> None:
        """Remove its hooks, and wait for MLflow."""
        self._observer.close()
        if self._mlflow:
            self._mlflow.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _measure(self, loss: Tensor | float | None) -> StepResult:
        if self._observer.engine.is_accumulating:
            raise RuntimeError(
                "call monitor.step only where engine.is_gradient_accumulation_boundary()"
            )
        mean = loss.item() if isinstance(loss, Tensor) else loss or 0.0
        result, _ = self._observer.take(mean, with_gradients=True)
        if not self._added_aux:  # then the weights are not those of the loop's loss
            del result.aux["total"]
        return result

    def _add_output_logits(self, dtype: torch.dtype) -> None:
        """Inspect the logits in another pass, since `train_step` never has them whole."""
        observer = self._observer
        engine = observer.engine
        model = engine.model
        found = observer.inspection
        is_lm = isinstance(model, PreTrainedModel) and model.get_output_embeddings() is not None
        if found and observer.batch and is_lm and "output" not in found.logits:
            autocast = torch.autocast(engine.ranks.device.type, dtype, dtype != engine.dtype)
            with engine.evaluating():
                compute = autocast(partial(inspect, model))
                found.logits.update(engine.forward(compute, opening_of(observer.batch)).logits)

    def _go_to(self, steps: int) -> None:
        self.steps = steps  # that are done
        self._observer.inspection = Inspection({}, {}) if steps < self._log.diag_steps else None

"""Runs the lm-eval tasks."""

import torch

from moe_train.analysis.tasks import Tasks, task_model
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run


class Benchmarks(Callback):
    def __init__(self, tasks: Tasks | None, device: torch.device, batch_size: int) -> None:
        self._tasks, self._device, self._batch_size = tasks, device, batch_size

    def on_start(self, run: Run) -> None:
        if self._tasks:
            with run.model() as model:
                wrapped = task_model(model, run.tokenizer, self._device, self._batch_size)
                self._tasks.try_generating(wrapped)

    def on_step(self, run: Run, result: StepResult) -> None:
        if self._tasks and run.is_due(run.config.eval.tasks_every):
            with run.model() as model:
                wrapped = task_model(model, run.tokenizer, self._device, self._batch_size)
                run.log(self._tasks.run(wrapped))
            run.print("tasks", self.summary(run).get("tasks", ""))

    def summary(self, run: Run) -> dict[str, str]:
        latest = run.metrics.items()
        figures = [f"{name[6:]} {value:.4g}" for name, value in latest if name.startswith("tasks/")]
        return {"tasks": "  ".join(figures)} if figures else {}

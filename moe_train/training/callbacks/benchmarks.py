"""Runs the lm-eval tasks."""

from typing import TYPE_CHECKING, Any

import torch

from moe_train.analysis.tasks import Tasks, task_model
from moe_train.records import StepResult
from moe_train.training.callbacks.callback import Callback, Run

if TYPE_CHECKING:
    from moe_train.analysis.task_model import TaskModel


class Benchmarks(Callback):
    def __init__(
        self, tasks: Tasks | None, device: torch.device, batch_size: int, has_chats: bool
    ) -> None:
        self._tasks, self._device, self._batch_size = tasks, device, batch_size
        self._has_chats = has_chats

    def on_start(self, run: Run) -> None:
        if self._tasks:
            with run.model() as model:
                self._tasks.try_generating(self._wrapped(run, model))

    def on_step(self, run: Run, result: StepResult) -> None:
        if self._tasks and run.is_due(run.config.eval.tasks_every):
            with run.model() as model:
                run.log(self._tasks.run(self._wrapped(run, model)))
            run.print("tasks", self.summary(run).get("tasks", ""))

    def _wrapped(self, run: Run, model: Any) -> "TaskModel":
        asked = run.config.eval.tasks_chat
        chat = self._has_chats if asked is None else asked
        return task_model(model, run.tokenizer, self._device, self._batch_size, chat)

    def summary(self, run: Run) -> dict[str, str]:
        latest = run.metrics.items()
        figures = [f"{name[6:]} {value:.4g}" for name, value in latest if name.startswith("tasks/")]
        return {"tasks": "  ".join(figures)} if figures else {}

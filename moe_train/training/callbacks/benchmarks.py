"""Scores the model on the lm-eval tasks of `eval.tasks`."""

from typing import TYPE_CHECKING, Any

from moe_train.analysis.tasks import Tasks, task_model
from moe_train.config.batching import Batching
from moe_train.training.callbacks.callback import Callback, Run

if TYPE_CHECKING:
    from moe_train.analysis.task_model import TaskModel

_PREFIX = "tasks/"  # of their metrics' names


class Benchmarks(Callback):
    """The trainer calls `evaluate` when the tasks are due."""

    def __init__(self, tasks: Tasks | None, batching: Batching, has_chats: bool) -> None:
        self._tasks = tasks
        self._batch_size = batching.micro_batch_size
        self._has_chats = has_chats

    def on_start(self, run: Run) -> None:
        """Find out now, and not after hours, if a task needs text that the model cannot write."""
        if self._tasks:
            with run.model() as model:
                self._tasks.try_generating(self._task_model(run, model))

    def is_due(self, run: Run) -> bool:
        return self._tasks is not None and run.is_due(run.config.eval.tasks_every)

    def evaluate(self, run: Run) -> None:
        assert self._tasks is not None
        with run.model() as model:
            scores = self._tasks.run(self._task_model(run, model))
        run.log(scores)
        run.print("tasks", _describe_scores(run))

    def summary(self, run: Run) -> dict[str, str]:
        scores = _describe_scores(run)
        return {"tasks": scores} if scores else {}

    def _task_model(self, run: Run, model: Any) -> "TaskModel":
        as_chat = run.config.eval.tasks_chat
        if as_chat is None:
            as_chat = self._has_chats
        return task_model(model, run.tokenizer, run.device, self._batch_size, as_chat, run.lockstep)


def _describe_scores(run: Run) -> str:
    return "  ".join(
        f"{name.removeprefix(_PREFIX)} {value:.4g}"
        for name, value in run.metrics.items()
        if name.startswith(_PREFIX)
    )

"""Benchmarks, through lm-eval."""

import logging
import re
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.errors import UserError, first_line
from moe_train.extras import import_extra
from moe_train.files import user_path
from moe_train.models.building import not_causal


def is_task_file(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


def check_tasks(backbone: PreTrainedConfig) -> None:
    if obstacle := not_causal(backbone):
        raise UserError(
            f"lm-eval's tasks score next tokens from the start of a text, but {obstacle}"
        )


class Tasks:
    def __init__(self, names: Sequence[str]) -> None:
        """Loads them and their data, so that a mistake shows before any training."""
        tasks = import_extra("lm_eval.tasks", "eval")
        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of how we must call it
        # Indexing the bundled tasks takes seconds, and task files do not need it.
        self._manager = tasks.TaskManager(include_defaults=not all(map(is_task_file, names)))
        self._names = [str(user_path(name)) if is_task_file(name) else name for name in names]
        for name in self._names:
            if not (
                user_path(name).is_file() if is_task_file(name) else name in self._manager.all_tasks
            ):
                raise UserError(
                    f"{name} is neither a task file nor a task that `lm-eval ls tasks` lists"
                )
            try:
                self._manager.load([name])
            except Exception as error:  # from YAML, Jinja, datasets or the network
                raise UserError(
                    f"cannot load the task {name}: {first_line(error) or repr(error)}"
                ) from error

    def run(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,
        batch_size: int,
        limit: int | None,
    ) -> dict[str, float]:
        """As `tasks/TASK/METRIC`. Every rank must call it, and the first gets them."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        longest = getattr(model.config, "max_position_embeddings", None)
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):  # its progress bars
            wrapped = HFLM(
                model, "causal", tokenizer=tokenizer, batch_size=batch_size, max_length=longest
            )
            wrapped._device = device  # a sharded parameter's may be another
            outcome = simple_evaluate(
                wrapped,
                tasks=self._names,
                task_manager=self._manager,
                limit=limit,
                bootstrap_iters=0,
                log_samples=False,
            )
        results: dict[str, dict[str, Any]] = outcome["results"] if outcome else {}
        return {
            f"tasks/{task}/{re.sub(',none$', '', metric)}": float(value)
            for task, metrics in results.items()
            for metric, value in metrics.items()
            if "," in metric and "_stderr," not in metric and isinstance(value, int | float)
        }

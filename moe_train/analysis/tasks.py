"""Loads, checks and runs lm-eval's tasks."""

import logging
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from moe_train.config.schema import EvalConfig
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError
from moe_train.extras import import_extra
from moe_train.files import user_path
from moe_train.models.architectures import architecture_of
from moe_train.patching import replaced

if TYPE_CHECKING:
    from moe_train.analysis.task_model import TaskModel


def is_task_file(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


def check_tasks(backbone: PreTrainedConfig) -> None:
    if obstacle := architecture_of(backbone).not_causal():
        raise UserError(
            f"lm-eval's tasks score next tokens from the start of a text, but {obstacle}"
        )


def task_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    batch_size: int,
    chat: bool,
    lockstep: Ranks | None = None,
) -> "TaskModel":
    """Return the model as lm-eval calls it. In a run, `lockstep` is the engine's."""
    from moe_train.analysis.task_model import TaskModel  # lm-eval is optional

    if chat and not tokenizer.chat_template:
        raise UserError(
            "this model's tokenizer has no chat template to put the tasks in; leave out --chat or "
            "eval.tasks_chat"
        )
    return TaskModel(model, tokenizer, device, batch_size, chat, lockstep)


class Tasks:
    """Some tasks with their data, loaded at once so that a mistake shows before any training."""

    def __init__(self, names: Sequence[str], limit: int | None, fewshot: int | None = None) -> None:
        import_extra("lm_eval.tasks", "eval")
        from moe_train.analysis.task_model import FewShotSafeManager

        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of how we must call it
        self._limit = limit
        self._fewshot = fewshot
        # Indexing the bundled tasks takes seconds, and task files do not need it.
        self._manager = FewShotSafeManager(include_defaults=not all(map(is_task_file, names)))
        self._names = [str(user_path(name)) if is_task_file(name) else name for name in names]
        self._generating: dict[str, dict[str, Any]] = {}  # each such task's generation_kwargs
        for name in self._names:
            try:
                self._load(name)
            except UserError:
                raise
            except Exception as error:  # from YAML, Jinja, datasets or the network
                raise UserError(f"cannot load the task {name}: {_cause(error)}") from error

    def _load(self, name: str) -> None:
        is_file = is_task_file(name)
        exists = user_path(name).is_file() if is_file else name in self._manager.all_tasks
        if not exists:
            raise UserError(
                f"{name} is neither a task file nor a task that `lm-eval ls tasks` lists"
            )
        tasks = self._manager.load([name])["tasks"]
        for task_name, task in tasks.items():
            if task.config.output_type == "generate_until":
                self._generating[task_name] = task.config.generation_kwargs
        if self._fewshot:
            _check_takes_examples(name, tasks.values())
        if is_file:
            _check_columns(name, tasks.values())
            self._rehearse(name)

    def _rehearse(self, name: str) -> None:
        """Score random answers, since a faulty row shows only when it is scored."""
        from lm_eval.models.dummy import DummyLM

        with _warnings_of("lm_eval.api.task") as warnings:
            self._evaluate(DummyLM(), [name], torch_random_seed=None)
        if strays := sum(warning.startswith("Label index") for warning in warnings):
            raise UserError(
                f"{name}: the answer of {strays} row(s) is neither one of its choices nor the "
                "number of one, counted from 0; correct those rows, or doc_to_target"
            )

    def _evaluate(self, model: Any, names: list[str], **options: Any) -> Any:
        from lm_eval import evaluator

        with (
            redirect_stdout(StringIO()),  # its progress bars
            redirect_stderr(StringIO()),
            # These run git and pip, for a record that is not kept.
            replaced(evaluator, "get_git_commit_hash", lambda: None),
            replaced(evaluator, "add_env_info", lambda _: None),
        ):
            return evaluator.simple_evaluate(
                model,
                tasks=names,
                task_manager=self._manager,
                limit=self._limit,
                num_fewshot=self._fewshot,
                bootstrap_iters=0,
                log_samples=False,
                **options,
            )

    def try_generating(self, model: "TaskModel") -> None:
        """Write one answer for each generating task, to refuse settings that cannot work."""
        from lm_eval.api.instance import Instance

        for name, settings in self._generating.items():
            request = Instance("generate_until", {}, ("a", settings), 0)
            try:
                model.generate_until([request], disable_tqdm=True)
            except (AssertionError, TypeError, ValueError) as error:
                raise UserError(
                    f"the task {name} cannot generate with this model; change its "
                    f"generation_kwargs or data.seq_len, or leave it out. {_cause(error)}"
                ) from error

    def run(self, model: "TaskModel") -> dict[str, float]:
        """Return `tasks/TASK/METRIC` on the first rank. Every rank must call it."""
        evaluation = self._evaluate(model, self._names, apply_chat_template=model.chat)
        results: dict[str, dict[str, Any]] = evaluation["results"] if evaluation else {}
        return {
            f"tasks/{task}/{re.sub(',none$', '', metric)}": float(value)
            for task, metrics in results.items()
            for metric, value in metrics.items()
            if "," in metric and "_stderr," not in metric and isinstance(value, int | float)
        }


def tasks_of(settings: EvalConfig) -> Tasks | None:
    """Load a run's tasks, if it has any."""
    if not settings.tasks:
        return None
    return Tasks(settings.tasks, settings.tasks_limit, settings.tasks_fewshot)


def _check_takes_examples(name: str, tasks: Iterable[Any]) -> None:
    """Refuse a task that lm-eval would run without the solved examples that were asked for."""
    if all(
        task.config.num_fewshot == 0 or task.config.output_type == "loglikelihood_rolling"
        for task in tasks
    ):
        raise UserError(
            f"the task {name} takes no solved examples; run it without --fewshot or "
            "eval.tasks_fewshot"
        )


def _check_columns(name: str, tasks: Iterable[Any]) -> None:
    """Refuse a misspelt column, which lm-eval would take for the text of every row."""
    for task, key in product(tasks, ("doc_to_text", "doc_to_target")):
        word = getattr(task.config, key)
        columns = getattr(task, "features", None)
        if isinstance(word, str) and word.isidentifier() and columns and word not in columns:
            raise UserError(
                f"{name}: {key} is {word}, but the columns are {', '.join(columns)}. For the same "
                f"word in every row, write \"{{{{ '{word}' }}}}\""
            )


@contextmanager
def _warnings_of(name: str) -> Iterator[list[str]]:
    """Gather a logger's warnings in a list, instead of printing them."""
    named_logger = logging.getLogger(name)
    warnings = []

    def gather(record: logging.LogRecord) -> bool:
        warnings.append(record.getMessage())
        return False

    named_logger.setLevel(logging.WARNING)
    named_logger.addFilter(gather)
    try:
        yield warnings
    finally:
        named_logger.removeFilter(gather)
        named_logger.setLevel(logging.NOTSET)


def _cause(error: BaseException) -> str:
    """Describe the first cause, with its function: many of lm-eval's errors have no message."""
    while error.__cause__:
        error = error.__cause__
    cause = type(error).__name__
    if frames := traceback.extract_tb(error.__traceback__):
        cause += f" in {frames[-1].name}"
    message = " ".join(str(error).split())[:400]
    return f"{cause}: {message}" if message else cause

"""Benchmarks, through lm-eval."""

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
from moe_train.errors import UserError
from moe_train.extras import import_extra
from moe_train.files import user_path
from moe_train.models.architectures import architecture_of
from moe_train.patching import replaced

if TYPE_CHECKING:
    from moe_train.analysis.task_model import TaskModel

logger = logging.getLogger(__name__)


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
    batch: int,
    chat: bool,
) -> "TaskModel":
    from moe_train.analysis.task_model import TaskModel  # lm-eval is optional

    if chat and not tokenizer.chat_template:
        raise UserError(
            "this model's tokenizer has no chat template to put the tasks in; leave out --chat or "
            "eval.tasks_chat"
        )
    return TaskModel(model, tokenizer, device, batch, chat)


class Tasks:
    def __init__(self, names: Sequence[str], limit: int | None, fewshot: int | None = None) -> None:
        """Loads them and their data, so that a mistake shows before any training."""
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
            is_file = is_task_file(name)
            if not (user_path(name).is_file() if is_file else name in self._manager.all_tasks):
                raise UserError(
                    f"{name} is neither a task file nor a task that `lm-eval ls tasks` lists"
                )
            try:
                loaded = self._manager.load([name])["tasks"]
                self._generating |= {
                    own: task.config.generation_kwargs
                    for own, task in loaded.items()
                    if task.config.output_type == "generate_until"
                }
                if fewshot:
                    _check_takes_examples(name, loaded.values())
                if is_file:
                    _check_columns(name, loaded.values())
                    self._rehearse(name)
            except UserError:
                raise
            except Exception as error:  # from YAML, Jinja, datasets or the network
                raise UserError(f"cannot load the task {name}: {_cause(error)}") from error

    def _rehearse(self, name: str) -> None:
        """Scores random answers, since a faulty row shows only when it is scored."""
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
        """Whether a task's settings suit the model shows only when it writes an answer."""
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
        """As `tasks/TASK/METRIC`. Every rank must call it, and the first gets them."""
        outcome = self._evaluate(model, self._names, apply_chat_template=model.chat)
        results: dict[str, dict[str, Any]] = outcome["results"] if outcome else {}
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
    """lm-eval would run such a task without them."""
    configs = (task.config for task in tasks)
    if all(c.num_fewshot == 0 or c.output_type == "loglikelihood_rolling" for c in configs):
        raise UserError(
            f"the task {name} takes no solved examples; run it without --fewshot or "
            "eval.tasks_fewshot"
        )


def _check_columns(name: str, tasks: Iterable[Any]) -> None:
    """lm-eval would take a misspelt column for the text of every row."""
    for task, key in product(tasks, ("doc_to_text", "doc_to_target")):
        word, columns = getattr(task.config, key), getattr(task, "features", None)
        if isinstance(word, str) and word.isidentifier() and columns and word not in columns:
            raise UserError(
                f"{name}: {key} is {word}, but the columns are {', '.join(columns)}. For the same "
                f"word in every row, write \"{{{{ '{word}' }}}}\""
            )


@contextmanager
def _warnings_of(name: str) -> Iterator[list[str]]:
    """Gathers them instead of printing them."""
    source, found = logging.getLogger(name), []

    def gather(record: logging.LogRecord) -> bool:
        found.append(record.getMessage())
        return False

    source.setLevel(logging.WARNING)
    source.addFilter(gather)
    try:
        yield found
    finally:
        source.removeFilter(gather)
        source.setLevel(logging.NOTSET)


def _cause(error: BaseException) -> str:
    """Many of lm-eval's errors have no message, but the function's name says what is amiss."""
    while error.__cause__:
        error = error.__cause__
    inside = [frame.name for frame in traceback.extract_tb(error.__traceback__)[-1:]]
    message = " ".join(str(error).split())[:400]
    return " in ".join([type(error).__name__, *inside]) + (f": {message}" if message else "")

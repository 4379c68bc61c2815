"""Uses a trained run: its loss on text, and its continuation of a prompt."""

import math
import os
from collections.abc import Sequence

from moe_train.analysis.tasks import Tasks, check_tasks, task_model
from moe_train.config.fields import listed
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.corpus import prepare_validation
from moe_train.data.readers.conversations import Conversation
from moe_train.errors import UserError
from moe_train.inference.substitution import substitution_metrics, tests_for
from moe_train.inference.trained_run import Trained
from moe_train.models.generation import Sampling
from moe_train.objectives.data_check import check_data
from moe_train.objectives.writer import writer_of
from moe_train.training.validation import baseline_metrics, validation_metrics


def evaluate(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    *,
    text_field: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    budget: float | None = None,
    substitute: bool = False,
    tasks: Sequence[str] = (),
    limit: int | None = None,
) -> dict[str, float]:
    """The checkpoint's `step` and its `val/...` metrics, computed in fp32.

    On the run's own validation text, or on all of `data`: a file, folder, glob or hub dataset,
    or a list of them, read with the run's settings unless others are given. `decimal` and
    `date_format` are for an event table.

    Args:
        budget: for a model with paths, the mean cost to run at.
        substitute: add `substitute/...`, the rise in loss when the routes are replaced.
        tasks: lm-eval's names or task files, for `tasks/...`. Alone, they replace `val/...`.
        limit: the most examples of each task.
    """
    if limit is not None and (limit < 1 or not tasks):
        raise UserError("limit must be at least 1, and goes with tasks")
    trained = Trained(run)
    metrics: dict[str, float] = {"step": trained.checkpoint.manifest.step}
    if substitute and not tests_for(trained.model):
        raise UserError(
            "the substitution test needs one of moe-train's own routers, and this model is dense "
            "or has its own"
        )
    if budget is not None:
        trained.spend(budget)
    if tasks:
        check_tasks(trained.model.config)
        tokenizer, rows = trained.checkpoint.tokenizer(), trained.batching.micro_batch_size
        loaded = Tasks([tasks] if isinstance(tasks, str) else tasks, limit)
        model = task_model(trained.model, tokenizer, trained.ranks.device, rows)
        loaded.try_generating(model)
        metrics |= loaded.run(model)
        if data is None and not substitute:
            return metrics
    if data is None:
        remedy = "its validation text is gone; name the text to evaluate on with --data"
        stores = trained.corpus(remedy).val
    else:
        given = trained.reading(
            [*map(os.fspath, listed(data))], text_field, encoding, decimal, date_format
        )
        stores = prepare_validation(given, trained.checkpoint.tokenizer())
    check_data(trained.objective, "validation", stores.values())
    model, batching = trained.model, trained.batching
    metrics |= validation_metrics(
        trained.observe, model, trained.objective, stores, batching, trained.ranks
    )
    metrics |= baseline_metrics(trained.objective, trained.training_stores(), stores.values())
    if substitute:
        metrics |= substitution_metrics(trained, stores)
    return metrics


def generate(
    run: str | os.PathLike[str],
    prompt: str = "",
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    budget: float | None = None,
    chat: bool = False,
) -> str:
    """The prompt and the model's continuation of it. Temperature 0 is greedy.

    For a model with paths, `budget` is the mean cost to run at. With `chat`, the prompt is a
    user's turn, and the result is the assistant's answer alone.
    """
    greedy = not temperature
    limits = {
        "max_new_tokens must be at least 1": max_new_tokens >= 1,
        "temperature must be 0, or at least 0.0001": greedy or 1e-4 <= temperature < math.inf,
        "top_p must be above 0 and at most 1": 0 < top_p <= 1,
        "seed must be from 0 to 2**63": 0 <= seed <= 2**63,
        "the prompt must be valid Unicode": prompt.encode(errors="ignore").decode() == prompt,
    }
    for limit, met in limits.items():
        if not met:
            raise UserError(limit)
    trained = Trained(run)
    writer = writer_of(trained.objective)
    if budget is not None:
        trained.spend(budget)
    tokenizer = trained.checkpoint.tokenizer()
    if not chat:
        ids = writer.ids_of(tokenizer, prompt)
    elif tokenizer.chat_template:
        question = Conversation([{"role": "user", "content": prompt}])
        ids = ChatEncoder(tokenizer).encode(question, prompting=True).ids
    else:
        raise UserError("this run's tokenizer has no chat template; leave --chat out")
    sampling = Sampling(max_new_tokens, trained.ranks.device, 0, temperature, top_p, seed)
    return ("" if chat else prompt) + writer.write(trained.model, tokenizer, ids, sampling)

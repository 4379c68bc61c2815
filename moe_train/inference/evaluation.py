"""Uses a run or a transformers model: its loss on text, and its continuation of a prompt."""

import math
import os
from collections.abc import Sequence

from moe_train.analysis.tasks import Tasks, check_tasks, task_model
from moe_train.config.fields import listed
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.readers.chat_rows import Conversation
from moe_train.errors import UserError, first_that_holds
from moe_train.inference.model_choice import open_model
from moe_train.inference.samples import asks_as_chat
from moe_train.inference.substitution import substitution_metrics, tests_for
from moe_train.loading.saved_model import SavedRun
from moe_train.models.generation import Sampling
from moe_train.objectives.data_check import check_data
from moe_train.objectives.writer import writer_of
from moe_train.training.reference import attach_reference, check_context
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
    seq_len: int | None = None,
    revision: str | None = None,
    chat: bool | None = None,
    fewshot: int | None = None,
) -> dict[str, float]:
    """A model's `val/...` metrics, computed in fp32, and for a run its `step`.

    On the run's own validation text, or on all of `data`: a file, folder, glob or hub dataset,
    or a list of them, read with the run's settings unless others are given. `decimal` and
    `date_format` are for an event table.

    Args:
        run: a run, a checkpoint, or a transformers folder or hub id, which needs `data` or `tasks`.
        budget: for a model with paths, the mean cost to run at.
        substitute: add `substitute/...`, the rise in loss when the routes are replaced.
        tasks: lm-eval's names or task files, for `tasks/...`. Alone, they replace `val/...`.
        limit: the most examples of each task.
        seq_len: the sequence length for `val/...`. By default the run's or else 256, or more if
            a conversation needs it.
        revision: a hub model's branch, tag or commit.
        chat: put the tasks through the chat template. By default, if the run trained on chats or
            a transformers model has a template.
        fewshot: solved examples before each question. By default the task's own number.
    """
    faults = {
        "limit must be at least 1, and goes with tasks": (
            limit is not None and (limit < 1 or not tasks)
        ),
        "fewshot must be 0 or more, and goes with tasks": (
            fewshot is not None and (fewshot < 0 or not tasks)
        ),
        "--chat and --no-chat go with --tasks": chat is not None and not tasks,
        "--text-field, --encoding, --decimal and --date-format go with --data": (
            data is None and (text_field or encoding or decimal or date_format)
        ),
        "--seq-len is for the loss on text; tasks take all the model's positions": (
            seq_len is not None and tasks and data is None and not substitute
        ),
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)
    opened = open_model(run, revision)
    if seq_len is not None:
        opened.set_seq_len(seq_len)
    if data is not None or (tasks and not substitute):
        opened.score_as_any_model()
    elif opened.config.objective.uses_frozen_model and isinstance(saved := opened.saved, SavedRun):
        compared = opened.objective, opened.model, opened.tokenizer, opened.ranks.device
        attach_reference(*compared, saved.checkpoint)
    stores = None
    if data is not None:
        paths = [*map(os.fspath, listed(data))]
        given = opened.reading(paths, text_field, encoding, decimal, date_format)
        stores = opened.stores_for(given, seq_len)
    metrics: dict[str, float] = {} if opened.step is None else {"step": opened.step}
    if substitute and not tests_for(opened.model):
        raise UserError(
            "the substitution test needs one of moe-train's own routers, and this model is dense "
            "or has its own"
        )
    if budget is not None:
        opened.spend(budget)
    if tasks:
        check_tasks(opened.model.config)
        tokenizer, rows = opened.tokenizer, opened.batching.micro_batch_size
        loaded = Tasks([tasks] if isinstance(tasks, str) else tasks, limit, fewshot)
        chat = asks_as_chat(opened, chat)
        model = task_model(opened.model, tokenizer, opened.ranks.device, rows, chat)
        loaded.try_generating(model)
        metrics |= loaded.run(model)
        if data is None and not substitute:
            return metrics
    if stores is None:
        stores = opened.validation_stores()
        check_context(opened.objective, stores.values())
    check_data(opened.objective, "validation", stores.values())
    model, batching = opened.model, opened.batching
    metrics |= validation_metrics(
        opened.observe, model, opened.objective, stores, batching, opened.ranks
    )
    metrics |= baseline_metrics(opened.objective, opened.training_stores(), stores.values())
    if substitute:
        metrics |= substitution_metrics(opened, stores)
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
    revision: str | None = None,
) -> str:
    """The prompt and the model's continuation of it. Temperature 0 is greedy.

    `run` is a run, a checkpoint, a transformers folder, or a hub id at `revision`. For a model
    with paths, `budget` is the mean cost to run at. With `chat`, the prompt is a user's turn, and
    the result is the assistant's answer alone.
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
    opened = open_model(run, revision)
    opened.score_as_any_model()
    writer = writer_of(opened.objective)
    if budget is not None:
        opened.spend(budget)
    tokenizer = opened.tokenizer
    if not chat:
        ids = writer.ids_of(tokenizer, prompt)
    elif tokenizer.chat_template:
        question = Conversation([{"role": "user", "content": prompt}])
        ids = ChatEncoder(tokenizer).encode(question, prompting=True).ids
    else:
        raise UserError("this model's tokenizer has no chat template; leave --chat out")
    sampling = Sampling(max_new_tokens, opened.ranks.device, 0, temperature, top_p, seed)
    return ("" if chat else prompt) + writer.write(opened.model, tokenizer, ids, sampling)

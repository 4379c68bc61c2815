"""`moe_train.evaluate`: a model's loss on text, its answers' reward, or its scores on tasks."""

import logging
from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from moe_train.analysis.tasks import Tasks, check_tasks, task_model
from moe_train.arguments import PathName, type_checked
from moe_train.config.fields import OffloadChoice, Precision, listed
from moe_train.data.given_rows import GivenData, as_locations
from moe_train.data.modality import FileOptions
from moe_train.data.store import Store
from moe_train.engines.distributed.ranks import Ranks
from moe_train.errors import UserError, first_that_holds
from moe_train.files import user_path
from moe_train.inference.accuracy import GREEDY, open_quiz, reward_metrics
from moe_train.inference.author import Author
from moe_train.inference.data import RunData, open_given_data
from moe_train.inference.interventions import (
    Scorer,
    apply_budget,
    check_budget,
    check_substitution,
    substitution_metrics,
)
from moe_train.inference.loaded_source import AnyModel, LoadedSource, open_model
from moe_train.inference.options import ENCODING_KEYS, FILE_KEYS, data_overrides
from moe_train.inference.runner import running
from moe_train.inference.settings import (
    batching_for,
    settings_for,
    with_plain_loss,
    with_seq_len,
)
from moe_train.inference.steering import Ablations, Biases, Steering
from moe_train.loading.source import ModelSource
from moe_train.objectives.data_check import check_data
from moe_train.objectives.factory import make_objective
from moe_train.sampling.rewards.reward import RewardFunction
from moe_train.sampling.rewards.weighted import WeightedReward
from moe_train.tracking.answers import check_replaceable
from moe_train.training.on_policy.validation import written_stores
from moe_train.training.quiz import validation_reward
from moe_train.training.reference import attach_reference, check_context
from moe_train.training.validation import baseline_metrics, validation_metrics
from moe_train_kernels.machine import keep_freed_memory

logger = logging.getLogger(__name__)


@type_checked
def evaluate(
    run: AnyModel,
    data: "GivenData | None" = None,
    *overrides: str,
    reward: str | RewardFunction | None = None,
    max_new_tokens: int | None = None,
    system: str | None = None,
    out: PathName | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    budget: float | None = None,
    substitute: bool = False,
    tasks: PathName | Sequence[PathName] = (),
    limit: int | None = None,
    seq_len: int | None = None,
    revision: str | None = None,
    chat: bool | None = None,
    fewshot: int | None = None,
    experts_per_token: int | None = None,
    ablate: Ablations | None = None,
    steer: Biases | None = None,
    dtype: Precision | None = None,
    offload: OffloadChoice = "auto",
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> dict[str, float]:
    """Return a model's `val/...` metrics, and for a run its `step`, as `moe-train eval` does.

    Args:
        run: a run, a checkpoint, a transformers or peft folder, a hub id, or a loaded model.
        data: a file, folder, glob, hub dataset or `Dataset`, a list of them, or a list of rows. It
            is read with the run's settings unless others are given; `decimal` and `date_format`
            are for an event table. By default, the run's own validation text or, after
            `grpo`, its validation prompts with its reward.
        overrides: how to read the rows for a reward, such as `data.rename.problem=prompt`.
        reward: in place of the loss, have the model answer the data's rows and give the mean of
            this as `val/reward`: `exact`, `number`, `json`, `package.module:function`, or a
            function with TRL's signature.
        max_new_tokens: after which an answer is cut off. By default twice those of the rows'
            longest answer, and at least 256.
        system: the system prompt of each row that has none.
        out: a file for the answers and their rewards, as JSON lines.
        budget: for a model with paths, the mean cost to run at.
        substitute: add `substitute/...`, the rise in loss when the routes are replaced.
        tasks: lm-eval's names or task files, for `tasks/...`. Alone, they replace `val/...`.
        limit: the most examples of each task, or the most rows for a reward.
        seq_len: the sequence length for `val/...`. By default the run's or else 256, or more if
            a conversation needs it.
        revision: a hub model's branch, tag or commit.
        chat: put the tasks through the chat template. By default, if the run trained on chats or
            another model has a template. For a reward, it says whether a string is a user's turn.
        fewshot: solved examples before each question. By default the task's own number.
        experts_per_token, ablate, steer: as for `moe_train.steering`.
        dtype: what to compute in. By default a run's own precision, or else the fastest that
            suits the model.
        offload: where the weights live, as `model.offload` says for a run.
        tokenizer: that of a loaded model, unless it is from `load_model`.
    """
    task_names = list(map(str, listed(tasks)))
    options = FileOptions(text_field, encoding, decimal, date_format)
    scores_text = data is not None or substitute or not task_names
    has_reward = reward is not None
    # A run's own reward may stand in for `reward`, which shows only once the run is opened.
    may_take_own = not (has_reward or data is not None or task_names or substitute or seq_len)
    faults_without_reward = {
        "--max-new-tokens, --system, --out and data.KEY=VALUE go with --reward": (
            overrides or (max_new_tokens, system, out) != (None, None, None)
        ),
        "--limit goes with --tasks or --reward": limit is not None and not task_names,
        "--chat and --no-chat go with --tasks or --reward": chat is not None and not task_names,
    }
    faults = {
        **({} if has_reward or may_take_own else faults_without_reward),
        "--reward cannot go with --tasks, --substitute, --seq-len, --decimal or --date-format": (
            has_reward
            and (task_names or substitute or seq_len is not None or decimal or date_format)
        ),
        "max_new_tokens must be at least 1": max_new_tokens is not None and max_new_tokens < 1,
        "limit must be at least 1": limit is not None and limit < 1,
        "fewshot must be 0 or more, and goes with tasks": (
            fewshot is not None and (fewshot < 0 or not task_names)
        ),
        "--text-field, --encoding, --decimal and --date-format go with --data": (
            data is None and any(options)
        ),
        "--seq-len is for the loss on text; tasks take all the model's positions": (
            seq_len is not None and not scores_text
        ),
    }
    if fault := first_that_holds(faults):
        raise UserError(fault)
    paths = None if data is None else as_locations(data)
    steering = Steering(experts_per_token, ablate, steer)

    # All that can be refused comes before the weights are read.
    source = open_model(run, revision, tokenizer)
    metrics: dict[str, float] = {}
    if source.checkpoint:
        metrics["step"] = source.checkpoint.manifest.step
    learns_from_reward = source.checkpoint and source.checkpoint.config().objective.reward
    answers_reward = None if reward is None else WeightedReward([reward])
    if may_take_own and learns_from_reward:
        answers_reward = validation_reward(RunData(source).config, trusted=False)
    elif may_take_own and (fault := first_that_holds(faults_without_reward)):
        raise UserError(fault)
    if answers_reward:
        reading = data_overrides(overrides, ENCODING_KEYS if paths is None else FILE_KEYS)
        reading |= {key: value for key, value in options._asdict().items() if value}
        answers_path = None if out is None else user_path(out)
        if answers_path:
            check_replaceable(answers_path)
        author = Author(source, GREEDY, reading, steering, budget, dtype, offload)
        encoder = author.encoder(chat, system)
        quiz = open_quiz(author, encoder, answers_reward, paths, limit, max_new_tokens)
        return metrics | reward_metrics(author, quiz, answers_path)

    tokenizer = source.tokenizer()
    config = settings_for(source, dtype, offload)
    if learns_from_reward:  # which leaves it no loss of its own
        config = with_plain_loss(config)
    run_data = RunData(source)
    steering.check(source)
    if budget is not None:
        check_budget(budget, config, run_data)
    if substitute:
        check_substitution(source.outline, run_data)
    loaded_tasks = None
    if task_names:
        check_tasks(source.config)
        loaded_tasks = Tasks(task_names, limit, fewshot)
    stores: dict[str, Store] = {}
    if paths is not None:
        try:
            config, stores = open_given_data(source, tokenizer, config, paths, options, seq_len)
        except UserError as error:
            if source.checkpoint and run_data.config.objective.samples_batches:
                raise UserError(f"{error}. To have prompts answered, add --reward NAME") from error
            raise
    elif scores_text:
        config = config if seq_len is None else with_seq_len(config, source, seq_len)
        stores = run_data.validation_stores()
    else:
        config = with_plain_loss(config)
    if config.objective.uses_frozen_model and _is_merged(source):
        raise UserError("this run's loss needs its adapters unmerged; give the run, or data=")

    with running(source, config) as runner, steering.applied(runner.model):
        objective = make_objective(config, runner.model.config)
        ranks = Ranks(runner.device)
        attach_reference(objective, runner.model, tokenizer, ranks, source.checkpoint)
        scorer = Scorer(runner, objective, batching_for(source, config, runner.device))
        if budget is not None:
            apply_budget(budget, scorer, run_data)
        if loaded_tasks:
            as_chat = _asks_as_chat(source, tokenizer) if chat is None else chat
            metrics |= _task_metrics(loaded_tasks, scorer, tokenizer, as_chat)
        if config.objective.samples_batches:
            with runner.computing():
                stores = written_stores(runner.model, tokenizer, stores, config, ranks)
        if stores:
            metrics |= _text_metrics(scorer, stores, run_data)
        if substitute:
            metrics |= substitution_metrics(scorer, run_data, stores)
    return metrics


def _is_merged(source: ModelSource) -> bool:
    """Return whether `load_model` has merged adapters into this model."""
    record = source.record if isinstance(source, LoadedSource) else None
    return bool(record and record.is_merged and record.source.added)


def _asks_as_chat(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Decide whether tasks go through the chat template, and say which."""
    has_template = bool(tokenizer.chat_template)
    as_chat = source.checkpoint.manifest.state["has_chats"] if source.checkpoint else has_template
    if as_chat:
        logger.info("asking through the chat template; --no-chat asks in plain text")
    elif has_template:
        logger.info("asking in plain text, as the run trained; --chat uses the chat template")
    return bool(as_chat)


def _task_metrics(
    tasks: Tasks, scorer: Scorer, tokenizer: PreTrainedTokenizerBase, as_chat: bool
) -> dict[str, float]:
    runner = scorer.runner
    batch_size = scorer.batching.micro_batch_size
    model = task_model(runner.model, tokenizer, runner.device, batch_size, as_chat)
    with runner.computing():
        tasks.try_generating(model)
        return tasks.run(model)


def _text_metrics(
    scorer: Scorer, stores: Mapping[str, Store], run_data: RunData
) -> dict[str, float]:
    runner, objective, batching = scorer
    check_context(objective, stores.values())
    check_data(objective, "validation", stores.values())
    ranks = Ranks(runner.device)
    keep_freed_memory()  # or each batch would fault its activations in anew
    metrics = validation_metrics(runner.observe, runner.model, objective, stores, batching, ranks)
    return metrics | baseline_metrics(objective, run_data.training_stores(), stores.values())

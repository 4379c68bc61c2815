"""Everything that a user may have got wrong, prepared and checked before a model has memory."""

from itertools import count
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.analysis.tasks import Tasks, check_tasks, is_task_file, tasks_of
from moe_train.config.batching import plan_batching
from moe_train.config.schema import Config
from moe_train.config.seams import CALLBACKS
from moe_train.config.tree import differences, flatten
from moe_train.config.workload import Workload
from moe_train.data.cache import READING
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.corpus import Corpus
from moe_train.data.sources import anchor_paths
from moe_train.data.tokenizer import vocabulary_size
from moe_train.diagnostics.probes import choose_modules
from moe_train.engines.distributed.ranks import Ranks, local_device
from moe_train.errors import UserError
from moe_train.files import anchored, user_path
from moe_train.models.initial_weights import Source
from moe_train.models.moe.auxiliary import Balancer
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.rope import check_rope, longest_sequence
from moe_train.objectives.data_check import check_data
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from moe_train.optim.schedules import total_steps
from moe_train.optim.trial import check_optimizer
from moe_train.training.attention import choose_attention
from moe_train.training.batches import CorpusBatches
from moe_train.training.callbacks.callback import Callback
from moe_train.training.data_fit import is_left_to_data, prepare_data, rows_in
from moe_train.training.expert_selection import select_experts
from moe_train.training.precision import settle_precision
from moe_train.training.setup.memory_floor import check_memory, check_memory_without_vocabulary
from moe_train.training.setup.named_code import load_named_code
from moe_train.training.setup.origin import FromCheckpoint, Origin
from moe_train.training.setup.reference import attach_frozen, check_context


class Inputs(NamedTuple):
    corpus: Corpus
    batches: CorpusBatches
    steps: int
    model: PreTrainedModel  # empty
    weights: Source
    objective: Objective
    callbacks: dict[str, Callback]  # the user's, by the names of their state
    tasks: Tasks | None
    probed: list[str]  # the modules whose dynamics are saved
    needs_checkpoint: bool  # it is prepared to resume a run, and would be wrong for a new one
    workload: Workload  # with what the data has decided


def prepare_inputs(workload: Workload, origin: Origin, may_resume: bool = False) -> Inputs:
    """Also settles the config's precision, paths and open keys. Quick checks come first."""
    config, device = workload.config, local_device()
    config.data.require_training_data()
    if device.type == "cuda":
        torch.cuda.set_device(device)  # before a self-check opens a context on another
    callbacks = _load_plugins(config, device)
    _anchor_paths(config)
    if config.model.dtype is None:
        config.model.derive("dtype", origin.dtype())
    settle_precision(config, device)
    workload.deepspeed_settings(on_gpu=device.type == "cuda")
    tasks = tasks_of(config.eval)

    _check_memory_before_data(workload, origin, device)
    workload, corpus, resumed = prepare_data(workload, origin, may_resume)
    start = resumed or origin.continued
    needs_checkpoint = corpus.reading != READING
    if resumed and config.model.pretrained and not config.run.dir:  # which `with_origin` looks in
        origin, needs_checkpoint = FromCheckpoint(resumed), True
    if config.train.select_experts:
        earlier = start and start.config().train.selected_experts
        config.train.selected_experts = earlier or select_experts(workload, corpus, device)
    model = origin.model(config, corpus.tokenizer, corpus.train.values(), start)
    _check_fit(model, corpus.tokenizer, config)
    check_memory(workload.largest_stage(), model, device)
    choose_attention(model, config, device)
    probed, weights = choose_modules(model, config.dynamics), origin.weights(config)
    objective = _checked_objective(config, model, corpus)
    attach_frozen(objective, model, corpus.tokenizer, device, start)
    check_context(objective, [*corpus.train.values(), *corpus.val.values()])
    if corpus.has_chats and corpus.tokenizer.chat_template:
        _stop_at(model, ChatEncoder(corpus.tokenizer).stop_tokens())
    steps = total_steps(config, rows_in(corpus, config))
    return Inputs(
        corpus=corpus,
        batches=CorpusBatches(workload, corpus.train),
        steps=steps,
        model=model,
        weights=weights,
        objective=objective,
        callbacks=callbacks,
        tasks=tasks,
        probed=probed,
        needs_checkpoint=needs_checkpoint,
        workload=workload,
    )


def _check_memory_before_data(workload: Workload, origin: Origin, device: torch.device) -> None:
    """Refuse a model that is too large before the data is read, which may take long."""
    if (
        workload.config.data.format == "events" or workload.config.train.select_experts
    ):  # the data decides
        return
    if is_left_to_data(workload):
        workload = workload._replace(
            batching=plan_batching(workload.config, workload.layout.ranks, auto_tokens=1)
        )
    check_memory_without_vocabulary(workload, origin, device)


def _load_plugins(config: Config, device: torch.device) -> dict[str, Callback]:
    """For their errors. Only the callbacks are built yet."""
    load_named_code(config)
    check_optimizer(config.optim, device)
    callbacks: dict[str, Callback] = {}
    for entry in config.train.callbacks:
        name = next(key for n in count(1) if (key := f"{entry.name} {n}") not in callbacks)
        callbacks[name] = CALLBACKS.build(entry.name, **entry.args)
    return callbacks


def _anchor_paths(config: Config) -> None:
    anchor_paths(config.data)
    if config.run.init_from:
        config.run.init_from = str(user_path(config.run.init_from).absolute())
    if config.run.fork_from:
        config.run.fork_from = str(user_path(config.run.fork_from).absolute())
    if config.model.pretrained:
        config.model.pretrained = anchored(config.model.pretrained)
    if config.objective.teacher:
        config.objective.teacher = anchored(config.objective.teacher)
    if config.model.connections.encoder_in_use:
        config.model.connections.encoder = anchored(config.model.connections.encoder)
    config.eval.tasks = [
        anchored(task) if is_task_file(task) else task for task in config.eval.tasks
    ]


def _checked_objective(config: Config, model: PreTrainedModel, corpus: Corpus) -> Objective:
    objective = make_objective(config, model.config)
    if config.train.sequence_parallel > 1 and not objective.is_tokenwise:
        raise UserError(
            f"train.sequence_parallel cannot serve {type(objective).__name__}, whose loss needs "
            "whole sequences; set it to 1 or, in your own objective, set `is_tokenwise = True`"
        )
    check_data(objective, "training", corpus.train.values())
    check_data(objective, "validation", corpus.val.values())
    return objective


def _check_fit(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
    name, rows = config.model.pretrained, len(model.get_input_embeddings().weight)
    if (needed := vocabulary_size(tokenizer)) > rows:
        raise UserError(
            f"the tokenizer {config.data.tokenizer} has {needed:,} tokens, but the embedding of "
            f"{name} only {rows:,}; set data.tokenizer to the model's own"
        )
    longest = longest_sequence(model.config)
    if longest and config.data.seq_len > longest:
        raise UserError(
            f"data.seq_len is {config.data.seq_len}, but {name} takes at most {longest}"
        )
    for stage in config.stages:
        if stage.rope_theta or (name and longest and (stage.seq_len or 0) > longest):
            check_rope(model)  # without which it could not take more
    Balancer(moe_layers(model), config.balance)  # for its errors
    if config.eval.tasks:
        check_tasks(model.config)


def _stop_at(model: PreTrainedModel, tokens: list[int]) -> None:
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    if new := [token for token in tokens if token not in ends]:
        model.generation_config.eos_token_id = [end for end in (*ends, *new) if end is not None]


def check_agreement(config: Config, corpus: Corpus, ranks: Ranks) -> None:
    """Nodes can differ in their files, their arguments or their Python's builtin corpus."""
    settings = flatten(config.model_dump(mode="json"))
    own = {key: value for key, value in settings.items() if not key.endswith(".path")}
    first, *others = ranks.on_each(lambda: {**own, "the tokens of the data": corpus.fingerprint()})
    for rank, theirs in enumerate(others, 1):
        if keys := differences(first, theirs):
            raise UserError(
                f"ranks 0 and {rank} differ in {', '.join(keys)}; "
                "give every node the same arguments and files"
            )

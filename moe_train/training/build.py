"""Builds a `Trainer` from a plan: first the parts that hold no weights, then the engine."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_train.analysis.tasks import check_tasks
from moe_train.config.fields import listed
from moe_train.config.schema import Config
from moe_train.config.seams import CALLBACKS
from moe_train.config.workload import Workload
from moe_train.data.chat.encoder import ChatEncoder
from moe_train.data.corpus import Corpus
from moe_train.data.tokenizer import vocabulary_size
from moe_train.diagnostics.probes import choose_modules
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.distributed.watchdog import Watchdog
from moe_train.engines.engine import Engine
from moe_train.engines.factory import start_engine
from moe_train.errors import UserError
from moe_train.loading.materialization import fill_engine
from moe_train.loading.source import ModelSource
from moe_train.loading.views import AsHeld
from moe_train.models.counts import count_parameters, count_trainable, flops_per_token
from moe_train.models.hf.recomputed_attention import can_recompute_attention, recompute_attention
from moe_train.models.moe.auxiliary import Balancer
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.models.rope import check_rope, longest_sequence
from moe_train.objectives.data_check import check_data
from moe_train.objectives.factory import make_objective
from moe_train.objectives.objective import Objective
from moe_train.offload.lender import Lender
from moe_train.optim.optimizers import make_optimizer
from moe_train.records import DTYPES
from moe_train.sampling.rewards.quiz import Quiz
from moe_train.tracking.console import Console
from moe_train.training.attention import check_split, choose_attention
from moe_train.training.batches import make_batch_source
from moe_train.training.callbacks.callback import Callback
from moe_train.training.kernels import choose_kernels, compile_blocks, set_expert_backends
from moe_train.training.out_of_memory import check_memory
from moe_train.training.plan import RunPlan
from moe_train.training.precision import precision_at
from moe_train.training.quiz import build_quiz
from moe_train.training.reference import attach_reference, check_context
from moe_train.training.run_dir.original import OriginalKeeper
from moe_train.training.run_dir.record import earlier_status
from moe_train.training.run_dir.resume import planned_steps, report_learning_rate
from moe_train.training.step import probe_documents
from moe_train.training.summaries import print_start
from moe_train.training.trainer import Trainer


class RunParts(NamedTuple):
    """What is built before the trained model takes any memory."""

    model: PreTrainedModel  # on the meta device
    weights: ModelSource  # that a new run fills it with
    objective: Objective
    callbacks: dict[str, Callback]  # the config's, by the names of their state in a checkpoint
    probed: list[str]  # the modules whose dynamics are saved
    quiz: Quiz | None  # for `eval.reward`


def build_parts(plan: RunPlan, ranks: Ranks) -> RunParts:
    """Build the empty model and the objective, and refuse what does not suit them."""
    config = plan.config
    corpus = plan.corpus
    device = ranks.device
    callbacks = _build_callbacks(config)

    model, weights = plan.empty_model(config, corpus.tokenizer, corpus.train.values())
    _check_model(model, corpus.tokenizer, config)
    check_memory(plan, plan.workload, model, device)
    choose_attention(model, config, device)
    if config.model.attention == "auto" and can_recompute_attention(model):
        recompute_attention(model)
    if corpus.has_chats and corpus.tokenizer.chat_template:
        _add_stop_tokens(model, ChatEncoder(corpus.tokenizer).stop_tokens())
    probed = choose_modules(model, config.dynamics)
    weights.check()

    objective = _build_objective(config, model, corpus)
    attach_reference(objective, model, corpus.tokenizer, ranks, plan.continued_checkpoint)
    check_context(objective, [*corpus.train.values(), *corpus.val.values()])
    quiz = build_quiz(config, model.config, objective, corpus)
    return RunParts(model, weights, objective, callbacks, probed, quiz)


def build_trainer(
    plan: RunPlan,
    parts: RunParts,
    original: OriginalKeeper,
    ranks: Ranks,
    callbacks: Mapping[str, Callback],
    console: Console,
    watchdog: Watchdog,
) -> Trainer:
    """Shard and fill the model, and return a trainer at the run's first step. It writes nothing."""
    config = plan.config
    workload = plan.workload
    model = parts.model
    earlier = ranks.on_first(lambda: earlier_status(config, plan.start, plan.continued_checkpoint))

    kernels = choose_kernels(workload, model, ranks.device)
    parameters = count_parameters(model)  # while the model is still whole
    trainable = count_trainable(model)
    flops = {length: flops_per_token(model, length) for length in config.sequence_lengths}
    engine = build_engine(model, workload, ranks, original.weights, watchdog.beat)
    if not plan.continued_checkpoint:
        fill_engine(engine, original.weights, config, watchdog.beat)

    trainer = Trainer(
        plan,
        probed=parts.probed,
        flops_per_token=flops,
        rollbacks=earlier.rollbacks if earlier else [],
        engine=engine,
        original=original,
        objective=parts.objective,
        quiz=parts.quiz,
        batches=make_batch_source(workload, plan.corpus.train),
        callbacks={**parts.callbacks, **callbacks},
        console=console,
        watchdog=watchdog,
    )
    if checkpoint := plan.continued_checkpoint:
        trainer.restore(checkpoint)
        earlier_steps = planned_steps(checkpoint, config, plan.corpus)
        report_learning_rate(checkpoint, earlier_steps, config, plan.steps)
        if trainer.step == earlier_steps or (earlier and earlier.outcome == "finished"):
            trainer.keep_checkpoint(trainer.step)

    probe_documents(engine, precision_at(config.train, max(1, trainer.step)))
    check_split(engine.model, config)  # again, with what the probe has found
    print_start(trainer, kernels, parameters, trainable)
    return trainer


def build_engine(
    model: PreTrainedModel,
    workload: Workload,
    ranks: Ranks,
    weights: ModelSource | None = None,
    beat: Callable[[], None] = lambda: None,
) -> Engine:
    """Lay an empty model out over the ranks, with its optimizer. `fill_engine` comes next.

    Args:
        weights: that frozen weights are mapped or offloaded from. Without it, the engine has all.
        beat: called meanwhile, to tell a watchdog that the run is alive.
    """
    config = workload.config
    set_expert_backends(model, workload, ranks)
    lender = _choose_lender(model, workload, ranks.device, weights) if weights else None
    if lender:
        lender.withhold()
    engine = start_engine(model, partial(make_optimizer, config.optim), workload, ranks)
    if lender:
        lender.lend(ranks, beat)
    if config.train.compile:
        compile_blocks(model, config.train.activation_checkpointing)
    return engine


def _choose_lender(
    model: PreTrainedModel, workload: Workload, device: torch.device, weights: ModelSource
) -> Lender | None:
    if workload.layout.stage == 3 or not workload.config.inherits_model:
        return None
    is_cast = workload.holds_16_bits(on_gpu=device.type == "cuda")
    dtype = DTYPES[workload.config.train.precision] if is_cast else None
    return Lender(model, AsHeld(weights, model, device), workload.offload, device, dtype)


def _build_callbacks(config: Config) -> dict[str, Callback]:
    callbacks: dict[str, Callback] = {}
    for entry in config.train.callbacks:
        names = (f"{entry.name} {number}" for number in count(1))
        name = next(name for name in names if name not in callbacks)
        callbacks[name] = CALLBACKS.build(entry.name, **entry.args)
    return callbacks


def _build_objective(config: Config, model: PreTrainedModel, corpus: Corpus) -> Objective:
    objective = make_objective(config, model.config)
    if config.train.sequence_parallel > 1 and not objective.is_tokenwise:
        raise UserError(
            f"train.sequence_parallel cannot serve {type(objective).__name__}, whose loss needs "
            "whole sequences; set it to 1 or, in your own objective, set `is_tokenwise = True`"
        )
    if not config.objective.samples_batches:  # whose data has no targets yet
        check_data(objective, "training", corpus.train.values())
        check_data(objective, "validation", corpus.val.values())
    return objective


def _check_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: Config
) -> None:
    """Refuse a model that cannot take the run's tokens, lengths, auxiliary losses or tasks."""
    pretrained = config.model.outside_origin
    embedded = len(model.get_input_embeddings().weight)
    if (needed := vocabulary_size(tokenizer)) > embedded:
        raise UserError(
            f"the tokenizer {config.data.tokenizer} has {needed:,} tokens, but the embedding of "
            f"{pretrained} only {embedded:,}; set data.tokenizer to the model's own"
        )
    longest = longest_sequence(model.config)
    if longest and config.data.seq_len > longest:
        raise UserError(
            f"data.seq_len is {config.data.seq_len}, but {pretrained} takes at most {longest}"
        )
    outgrows_model = pretrained and longest and max(config.sequence_lengths) > longest
    if outgrows_model or any(stage.rope_theta for stage in config.stages):
        check_rope(model)
    Balancer(moe_layers(model), config.balance)  # which refuses losses that the routers cannot take
    if config.eval.tasks:
        check_tasks(model.config)


def _add_stop_tokens(model: PreTrainedModel, tokens: list[int]) -> None:
    ends = listed(model.generation_config.eos_token_id)
    if new := [token for token in tokens if token not in ends]:
        model.generation_config.eos_token_id = [end for end in (*ends, *new) if end is not None]

"""What a run prints about itself as it starts and as it ends."""

import math
import os
from collections.abc import Mapping

import torch
from rich import filesize

from moe_train.config.model import ModelConfig
from moe_train.config.schema import Config
from moe_train.config.workload import Workload
from moe_train.data.modality import modality_of
from moe_train.engines.distributed.host import peak_memory
from moe_train.engines.distributed.ranks import Ranks
from moe_train.engines.engine import Engine
from moe_train.models.architectures import architecture_of
from moe_train.models.counts import ParameterCounts
from moe_train.models.generation import Sampling
from moe_train.models.isolation import isolation_of
from moe_train.models.mtp.heads import HeadCounts, head_counts
from moe_train.models.rope import longest_sequence
from moe_train.objectives.roles import NoText
from moe_train.objectives.writer import WindowWriter, writer_of
from moe_train.offload.lender import lender_of
from moe_train.sampling.rows import PromptRow
from moe_train.sampling.sampler import end_ids
from moe_train.sampling.texts import complete
from moe_train.training.trainer import Trainer

_SHOWN_PROMPT_TOKENS = 200
# How a router's `top_k` reads, where it is no exact number of experts.
_INEXACT_AMOUNTS = {"top_p": "up to ", "relu": "about ", "expert_choice": "about "}


def print_start(
    trainer: Trainer, kernels: str, parameters: ParameterCounts, trainable: Mapping[str, int]
) -> None:
    """Print the table that opens a run. `trainable` counts the parameters by component."""
    config = trainer.stage.config
    rows = {
        "engine": trainer.stage.layout.describe(config),
        "ranks": f"{trainer.ranks.size} ({_describe_device(trainer.ranks)})",
        "precision": _describe_precision(config),
        "kernels": kernels,
        **_model_rows(config, trainer.engine),
        "parameters": f"{parameters.total:,} total, {parameters.active:,} active",
        "trainable": _describe_trainable(config, trainable),
        **_offload_row(config, trainer.engine),
        "exports as": _describe_export(config, trainer.engine),
        **_data_rows(trainer),
        **_schedule_rows(trainer),
        "run folder": str(trainer.plan.folder.path),
    }
    trainer.console.table("moe-train", rows)


def print_end(trainer: Trainer) -> None:
    """Print the table that closes a run, and a sample of its text. Every rank takes part."""
    ranks = trainer.ranks
    rows: dict[str, str] = {}
    for callback in trainer.callbacks.values():
        rows |= callback.summary(trainer.run)
    peak = max(ranks.on_each(lambda: peak_memory(ranks.device)))
    rows["peak memory"] = filesize.decimal(peak) + (" on one rank" if ranks.size > 1 else "")
    if trainer.step < trainer.steps:
        rows["stopped early"] = f"at step {trainer.step}: {trainer.stop_reason}"
    trainer.console.table("Summary", rows)

    can_write = not isinstance(trainer.objective, NoText)
    is_finite = math.isfinite(trainer.metrics.get("val/loss", 0))
    if trainer.stage.config.log.sample_tokens and can_write and is_finite:
        trainer.console.text("Sample", _sample(trainer))


def _describe_device(ranks: Ranks) -> str:
    if ranks.device.type == "cuda":
        return torch.cuda.get_device_name(ranks.device)
    threads = torch.get_num_threads()
    cores = os.cpu_count() or 1
    description = f"cpu, {threads} thread(s) each"
    if 2 * threads * ranks.size <= cores:
        description += f" of {cores}; OMP_NUM_THREADS sets it"
    return description


def _describe_precision(config: Config) -> str:
    train = config.train
    if train.fp32_warmup_steps:
        return f"{train.precision}, after {train.fp32_warmup_steps} steps in fp32"
    return train.precision


def _describe_trainable(config: Config, trainable: Mapping[str, int]) -> str:
    by_component = ", ".join(f"{component} {count:,}" for component, count in trainable.items())
    description = f"{sum(trainable.values()):,} ({by_component})"
    if config.train.lora.rank:
        description += f", LoRA of rank {config.train.lora.rank}"
    return description


def _offload_row(config: Config, engine: Engine) -> dict[str, str]:
    lender = lender_of(engine.model)
    if not (lender or config.freezes_stored_weights):
        return {}
    return {"offload": lender.describe() if lender else "none"}


def _model_rows(config: Config, engine: Engine) -> dict[str, str]:
    model = config.model
    rows = {}
    if model.pretrained:
        rows["pretrained"] = _describe_pretrained(model, engine)
    elif model.architecture:
        rows["architecture"] = f"{model.architecture} ({type(engine.model).__name__})"
    feed_forward = _describe_feed_forward(model)
    rows["model"] = f"{model.layers} layers of width {model.hidden_size}, {feed_forward}"
    if model.mtp:
        rows["MTP heads"] = _describe_heads(head_counts(engine.model.config))
    if model.paths.enabled:
        rows["paths"] = _describe_paths(model)
    if connections := model.connections.summary(model.layers * model.heads):
        rows["connections"] = connections
    return rows


def _describe_pretrained(model: ModelConfig, engine: Engine) -> str:
    if not architecture_of(engine.model.config).is_ours:
        return f"{model.pretrained} ({type(engine.model).__name__})"
    parts = model.mlp_size // model.moe.expert_size
    method = f"splitting each MLP in {parts}" if parts > 1 else "copying each MLP"
    redrawn = f", {model.reinit_fraction:.0%} drawn anew" if model.reinit_fraction else ""
    return f"{model.pretrained}, upcycled by {method}{redrawn}"


def _describe_heads(counts: HeadCounts) -> str:
    return f"{counts.total}, of which {counts.new} new" if counts.new else str(counts.total)


def _describe_feed_forward(model: ModelConfig) -> str:
    moe = model.moe
    if not moe.experts:
        return f"dense MLPs of width {model.mlp_size}"
    labels = [f"{name}: " for name in moe.groups] or [""]
    pools = []
    for label, pool in zip(labels, moe.pools(), strict=True):
        amount = _INEXACT_AMOUNTS.get(pool.router, "top-")
        pools.append(f"{label}{pool.router} {amount}{pool.top_k} of {pool.experts}")
    description = f"{', '.join(pools)} experts"
    if moe.shared_experts:
        description += f" and {moe.shared_experts} shared"
    routed_layers = len(moe.routed_blocks(model.layers))
    if routed_layers < model.layers:
        description += f" in {routed_layers} of them"
    return description


def _describe_paths(model: ModelConfig) -> str:
    paths = model.paths
    costs = zip(paths.choices, paths.costs(model.moe), strict=True)
    choices = ", ".join(f"{name} {cost:.2g}" for name, cost in costs)
    if paths.force:
        return f"{choices}; all tokens take {paths.force}"
    warm_up = f" after {paths.warmup_steps} steps of expert" if paths.warmup_steps else ""
    return f"{choices}; a mean cost of {paths.budget:g}{warm_up}"


def _describe_export(config: Config, engine: Engine) -> str:
    routers = (router for layer in engine.anatomy.layers for router in layer.routers)
    is_biased = config.balance.bias_rate > 0 or any(r.selection_bias.any() for r in routers)
    form = architecture_of(engine.model.config).export_form(is_biased)
    if form is None:
        return "nothing, since the model stays as it is"
    if form.obstacle:
        reason = f"no class in transformers has {form.obstacle}"
        return f"a model that needs `import moe_train.auto`: {reason}"
    return f"transformers' {form.config.model_type}"


def _data_rows(trainer: Trainer) -> dict[str, str]:
    config = trainer.stage.config
    corpus = trainer.plan.corpus
    model = trainer.engine.model
    rows = dict(corpus.forms)
    sources = ", ".join(f"{name} {store.info.tokens:,}" for name, store in corpus.train.items())
    held_out = sum(store.info.tokens for store in corpus.val.values())
    rows["tokens"] = f"{sources}; validation {held_out:,}"
    if config.model.outside_origin:
        rows["documents"] = isolation_of(model).value
    tokenizer = modality_of(config.data, corpus.tokenizer).vocabulary_name(config.data)
    rows["vocabulary"] = f"{model.config.get_text_config().vocab_size:,} ({tokenizer})"
    if config.objective.name != "causal":
        rows["objective"] = _describe_objective(config)
    return rows


def _describe_objective(config: Config) -> str:
    objective = config.objective
    if not objective.samples_batches:
        return objective.name
    parts = [f"{objective.name}, on-policy"]
    if objective.reward:
        parts = [f"{objective.name} ({objective.loss} loss) on {', '.join(objective.reward)}"]
    parts.append(
        f"{config.train.batch_size} prompt(s) x {objective.samples} sample(s) of up to "
        f"{objective.max_new_tokens:,} tokens for {objective.updates} update(s)"
    )
    if config.model.moe.experts:
        parts.append(f"routing replay {'on' if objective.replay else 'off'}")
    return "; ".join(parts)


def _schedule_rows(trainer: Trainer) -> dict[str, str]:
    rows = {"batch": _describe_batch(trainer.stage)}
    for stage in trainer.plan.config.stages:
        rows[f"from step {stage.step:,}"] = str(stage)
    epochs = trainer.batches.epochs(trainer.steps)
    rows["budget"] = f"{trainer.steps:,} steps ({epochs:.2f} epochs)"
    if trainer.step:
        rows["budget"] += f", resuming after step {trainer.step:,}"
    return rows


def _describe_batch(stage: Workload) -> str:
    batching = stage.batching
    readers = "rank(s)" if batching.parts == 1 else f"group(s) of {batching.parts} ranks"
    return (
        f"{batching.rows} sequences of {stage.config.data.seq_len} = {batching.ranks} {readers} x "
        f"{batching.accumulation} micro-batch(es) x {batching.micro_batch_size}"
    )


def _sample(trainer: Trainer) -> str:
    """Return the start of the validation text, as the model continues it."""
    config = trainer.stage.config
    corpus = trainer.plan.corpus
    model = trainer.engine.model
    writer = writer_of(trainer.objective)
    prompt = next(iter(corpus.val.values())).opening(config.data.seq_len)
    most_tokens = config.log.sample_tokens
    longest = longest_sequence(model.config)
    if longest and not isinstance(writer, WindowWriter):  # the model knows no later position
        prompt = prompt[-(longest - 1) :]
        most_tokens = min(most_tokens, longest - len(prompt))
    least_tokens = 0 if corpus.has_chats else most_tokens
    stop_ids = end_ids(model, corpus.tokenizer, corpus.has_chats)
    sampling = Sampling(most_tokens, trainer.ranks.device, least_tokens, stop_ids=stop_ids)
    row = PromptRow.of_ids(prompt)
    with trainer.passes.evaluating():
        [completed] = complete(
            model, corpus.tokenizer, [row], sampling, writer=writer, ranks=trainer.engine.lockstep
        )
    [continuation] = completed.texts
    if not corpus.has_chats:
        return writer.text_of(corpus.tokenizer, prompt) + continuation
    # Only a template's special tokens part the roles from their words, so they are shown.
    shown = prompt[-_SHOWN_PROMPT_TOKENS:]
    conversation = str(corpus.tokenizer.decode(shown, clean_up_tokenization_spaces=False))
    ellipsis = "..." if len(shown) < len(prompt) else ""
    return ellipsis + conversation + continuation

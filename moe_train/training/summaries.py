"""What a run says of itself as it starts and as it ends."""

import math
import os

import torch
from rich import filesize

from moe_train.config.model import ModelConfig
from moe_train.engines.distributed.host import peak_memory
from moe_train.models.architectures import architecture_of
from moe_train.models.counts import ParameterCounts
from moe_train.models.generation import Sampling
from moe_train.models.isolation import isolation_of
from moe_train.models.rope import longest_sequence
from moe_train.objectives.roles import NoText
from moe_train.objectives.writer import writer_of
from moe_train.training.session import Session
from moe_train.training.trainer import Trainer

_PROMPT_SHOWN = 200  # tokens


def print_start(
    session: Session,
    engine_name: str,
    kernels: str,
    parameters: ParameterCounts,
    trainable: dict[str, int],
) -> None:
    config, ranks, batching = session.config, session.engine.ranks, session.batching
    model, train, step = config.model, config.train, session.step
    device = f"cpu, {torch.get_num_threads()} thread(s) each"
    if 2 * torch.get_num_threads() * ranks.size <= (os.cpu_count() or 1):
        device += f" of {os.cpu_count()}; OMP_NUM_THREADS sets it"
    if ranks.device.type == "cuda":
        device = torch.cuda.get_device_name(ranks.device)
    warm_up = f", after {train.fp32_warmup_steps} steps in fp32" if train.fp32_warmup_steps else ""
    sources = (f"{name} {store.info.tokens:,}" for name, store in session.corpus.train.items())
    held_out = sum(store.info.tokens for store in session.corpus.val.values())
    epochs = session.course.epochs(session.steps)
    by_component = ", ".join(f"{component} {count:,}" for component, count in trainable.items())
    lora = f", LoRA of rank {train.lora.rank}" if train.lora.rank else ""
    vocabulary = session.engine.model.config.get_text_config().vocab_size
    tokens = "events" if config.data.format == "events" else config.data.tokenizer
    readers = "rank(s)" if batching.parts == 1 else f"group(s) of {batching.parts} ranks"
    rows = {
        "engine": engine_name,
        "ranks": f"{ranks.size} ({device})",
        "precision": f"{train.precision}{warm_up}",
        "kernels": kernels,
        **({"pretrained": _pretrained(session)} if model.pretrained else {}),
        "model": f"{model.layers} layers of width {model.hidden_size}, {_feed_forward(model)}",
        **({"paths": _paths(model)} if model.paths.enabled else {}),
        **_connections(model),
        "parameters": f"{parameters.total:,} total, {parameters.active:,} active",
        "trainable": f"{sum(trainable.values()):,} ({by_component}){lora}",
        "exports as": _export_form(session),
        **session.corpus.forms,
        "tokens": f"{', '.join(sources)}; validation {held_out:,}",
        **({"documents": isolation_of(session.engine.model).value} if model.pretrained else {}),
        "vocabulary": f"{vocabulary:,} ({tokens})",
        **({"objective": config.objective.name} if config.objective.name != "causal" else {}),
        "batch": (
            f"{batching.rows} sequences of {config.data.seq_len} = {batching.ranks} {readers} x "
            f"{batching.accumulation} micro-batch(es) x {batching.micro_batch_size}"
        ),
        **{f"from step {own.step:,}": str(own) for own in session.course.config.stages},
        "budget": f"{session.steps:,} steps ({epochs:.2f} epochs)"
        + (f", resuming after step {step:,}" if step else ""),
        "run folder": str(session.folder.path),
    }
    session.console.table("moe-train", rows)


def _pretrained(session: Session) -> str:
    model, built = session.config.model, session.engine.model
    if not architecture_of(built.config).is_ours:
        return f"{model.pretrained} ({type(built).__name__})"
    parts = model.mlp_size // model.moe.expert_size
    method = f"splitting each MLP in {parts}" if parts > 1 else "copying each MLP"
    anew = f", {model.reinit_fraction:.0%} drawn anew" if model.reinit_fraction else ""
    return f"{model.pretrained}, upcycled by {method}{anew}"


def _export_form(session: Session) -> str:
    routers = (router for layer in session.engine.anatomy.layers for router in layer.routers)
    biased = session.config.balance.bias_rate > 0 or any(r.selection_bias.any() for r in routers)
    if (form := architecture_of(session.engine.model.config).export_form(biased)) is None:
        return "nothing, since the model stays as it is"
    if form.obstacle:
        reason = f"no class in transformers has {form.obstacle}"
        return f"a model that needs `import moe_train.auto`: {reason}"
    return f"transformers' {form.config.model_type}"


def _feed_forward(model: ModelConfig) -> str:
    moe = model.moe
    if not moe.experts:
        return f"dense MLPs of width {model.mlp_size}"
    amounts = {"top_p": "up to ", "relu": "about ", "expert_choice": "about "}
    named = zip([f"{name}: " for name in moe.groups] or [""], moe.pools(), strict=True)
    pools = [
        f"{name}{pool.router} {amounts.get(pool.router, 'top-')}{pool.top_k} of {pool.experts}"
        for name, pool in named
    ]
    shared = f" and {moe.shared_experts} shared" if moe.shared_experts else ""
    routed = len(moe.routed_blocks(model.layers))
    where = f" in {routed} of them" if routed < model.layers else ""
    return f"{', '.join(pools)} experts{shared}{where}"


def _paths(model: ModelConfig) -> str:
    paths = model.paths
    costs = zip(paths.choices, paths.costs(model.moe), strict=True)
    offer = ", ".join(f"{name} {cost:.2g}" for name, cost in costs)
    if paths.force:
        return f"{offer}; all tokens take {paths.force}"
    warm_up = f" after {paths.warmup_steps} steps of expert" if paths.warmup_steps else ""
    return f"{offer}; a mean cost of {paths.budget:g}{warm_up}"


def _connections(model: ModelConfig) -> dict[str, str]:
    own = model.connections
    source = own.encoder if own.encoder_in_use else "a static table"
    texts = {
        "layers": f"each {own.mixing} mixes all earlier layers",
        "heads": (
            f"gates between {model.layers * model.heads} heads, from {source}; "
            f"scored after {own.prefix} tokens; input norm {own.input_norm}"
        ),
    }
    return {"connections": texts[own.kind]} if own.kind in texts else {}


def print_end(trainer: Trainer) -> None:
    session = trainer.session
    ranks = session.engine.ranks
    summaries = (callback.summary(trainer.run) for callback in trainer.callbacks.values())
    rows = {name: text for summary in summaries for name, text in summary.items()}
    peak = max(ranks.on_each(lambda: peak_memory(ranks.device)))
    rows["peak memory"] = filesize.decimal(peak) + (" on one rank" if ranks.size > 1 else "")
    if session.step < session.steps:
        rows["stopped early"] = f"at step {session.step}: {session.stop_reason}"
    session.console.table("Summary", rows)
    wanted = session.config.log.sample_tokens and not isinstance(session.objective, NoText)
    if wanted and math.isfinite(session.latest.get("val/loss", 0)):
        session.console.text("Sample", _sample(session))


def _sample(session: Session) -> str:
    """Continues the start of the validation text. All ranks run it, since they share weights."""
    tokenizer, length = session.corpus.tokenizer, session.config.log.sample_tokens
    store = next(iter(session.corpus.val.values()))
    prompt = store.opening(session.config.data.seq_len)
    longest = longest_sequence(session.engine.model.config)
    writer = writer_of(session.objective)
    if longest and not writer.in_windows:  # it knows no later position
        length = max(1, min(length, longest - len(prompt)))
    least = 0 if session.corpus.has_chats else length
    sampling = Sampling(length, session.engine.ranks.device, least)
    with session.evaluating():
        text = writer.write(session.engine.model, tokenizer, prompt, sampling)
    if not session.corpus.has_chats:
        return writer.text_of(tokenizer, prompt) + text
    # Only a template's special tokens part the roles from their words.
    asked = str(tokenizer.decode(prompt[-_PROMPT_SHOWN:], clean_up_tokenization_spaces=False))
    return ("..." if len(prompt) > _PROMPT_SHOWN else "") + asked + text

"""What each of the benchmark's processes runs. A step's contestant takes one step per message."""

import io
import os
import time
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.utils import is_flash_attn_2_available

from moe_train.config.layout import Layout, launched_layout
from moe_train.config.schema import Config
from moe_train.engines.distributed.host import peak_memory
from moe_train.engines.distributed.ranks import Ranks, join_ranks, local_device
from moe_train.models.attention import FLASH
from moe_train.models.hf.export_forms import transformers_form
from moe_train.models.transformer.routed_lm import RoutedConfig
from moe_train.optim.optimizers import make_optimizer
from moe_train.optim.schedules import learning_rate
from moe_train.records import StepResult
from moe_train.tools.bench.paths import bench_paths
from moe_train.training.batches import stored_batches
from moe_train.training.build import build_parts
from moe_train.training.callbacks.callback import Callback, Run
from moe_train.training.plan import complete_plan, plan_model
from moe_train.training.precision import autocast, precision_at
from moe_train.training.request import read_request
from moe_train.training.run import run_training
from moe_train_kernels.bench import bench_layers
from moe_train_kernels.machine import keep_freed_memory

ENDLESS = {"train.steps": 100_000, "eval.every": 0, "checkpoint.every": 0}


class Measurement(NamedTuple):
    """What a contestant reports after a step."""

    seconds: float
    peak_memory: int


def time_layers(pipe: Connection, shapes: list[str] | None, rounds: int) -> None:
    device = _announce_device()
    from moe_train.engines.zero.peers import DeepSpeedLayer

    # Its one-hot dispatch would need hundreds of gigabytes at the GPU shape.
    is_small = device.type == "cpu" and "gpu" not in (shapes or ())
    peers = {"DeepSpeed, with its router": DeepSpeedLayer} if is_small else {}
    with join_ranks(Layout(1, fsdp=True), timeout=60):
        for timing in bench_layers(shapes, rounds, peers):
            pipe.send(timing)
    pipe.send(None)


def time_paths(pipe: Connection, shapes: list[str] | None, rounds: int) -> None:
    for timing in bench_paths(shapes, rounds):
        pipe.send(timing)
    pipe.send(None)


def train_ours(pipe: Connection, config: Config, deepspeed: str | None, folder: str) -> None:
    """Train a real run, with its logging, diagnostics and MLflow."""
    overrides = [f"run.dir={folder}/run", *(f"{key}={value}" for key, value in ENDLESS.items())]
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    request = read_request(config, overrides, launched_layout(deepspeed, fsdp=False))
    with redirect_stdout(io.StringIO()):
        run_training(replace(request, allows_idle_keys=True), {"pace": _Pace(pipe)})


class _Pace(Callback):
    """Makes a run wait for a message before each step, and answer it with a measurement."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def on_start(self, run: Run) -> None:
        self._pipe.send("ready")

    def before_step(self, run: Run) -> None:
        try:
            self._pipe.recv()
        except EOFError:  # the benchmark is over. The run then waits for its feeder of MLflow
            raise SystemExit from None
        self._started = time.perf_counter()

    def on_step(self, run: Run, result: StepResult) -> None:
        self._pipe.send(_measure(self._started))


def train_transformers(
    pipe: Connection, config: Config, deepspeed: str | None, tunes_allocator: bool
) -> None:
    """Train transformers' model in a plain loop, with the same batches and fused optimizer."""
    if tunes_allocator:
        keep_freed_memory()
    device = _announce_device()
    request = read_request(config, (), launched_layout(deepspeed, fsdp=False))
    plan = complete_plan(plan_model(request))
    source = stored_batches(plan.workload, plan.corpus.train)
    model = transformers_model(config, build_parts(plan, Ranks(device)).model.config, device)
    optimizer = make_optimizer(config.optim, model)
    with join_ranks(plan.workload.layout, timeout=60):
        engine = None
        if settings := plan.workload.deepspeed_settings(device.type == "cuda"):
            from moe_train.engines.zero.peers import stock_engine

            engine = stock_engine(model, optimizer, settings)
        pipe.send("ready")
        for step in count(1):
            batches = source.read(step, rank=0)
            pipe.recv()
            started = time.perf_counter()
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config.optim, step, max(step, plan.steps))
            for batch in batches:
                ids = batch.input_ids.to(device)
                with autocast(precision_at(config.train, step), model.dtype, device):
                    loss = (engine or model)(input_ids=ids, labels=ids, use_cache=False).loss
                if engine:
                    engine.backward(loss)
                    engine.step()
                else:
                    (loss / len(batches)).backward()
            if not engine:
                torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
                optimizer.step()
                optimizer.zero_grad()
            pipe.send(_measure(started))


def transformers_model(config: Config, backbone: RoutedConfig, device: torch.device) -> Any:
    """Return transformers' nearest model to ours, at its fastest.

    In a bf16 run it has no fp32 weights, and on a GPU it uses flash-attn if that is installed.
    """
    form = transformers_form(backbone, biased=True)
    if config.model.moe.router == "sigmoid" and not form.obstacle:
        model_config = form.config
    else:
        model_config = _qwen3_config(config, backbone.vocab_size)
    options = {"experts_implementation": "grouped_mm"}
    if config.train.precision == "bf16":
        has_flash = device.type == "cuda" and is_flash_attn_2_available()
        options["dtype"] = "bfloat16"
        options["attn_implementation"] = FLASH if has_flash else "sdpa"
    with device:
        return AutoModelForCausalLM.from_config(model_config, **options).train()


def _qwen3_config(config: Config, vocab_size: int) -> Any:
    model = config.model
    moe = model.moe
    return Qwen3MoeConfig(
        vocab_size=vocab_size,
        hidden_size=model.hidden_size,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        head_dim=model.head_size,
        intermediate_size=model.mlp_size,
        moe_intermediate_size=moe.expert_size,
        num_experts=moe.experts,
        num_experts_per_tok=moe.top_k,
        norm_topk_prob=True,
        mlp_only_layers=list(range(moe.dense_layers)),
        output_router_logits=True,
        router_aux_loss_coef=config.balance.load / moe.top_k,
    )


def _announce_device() -> torch.device:
    """Return this process's device, and tell DeepSpeed of it before it is imported."""
    device = local_device()
    os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK="0")
    return device


def _measure(started: float) -> Measurement:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return Measurement(time.perf_counter() - started, peak_memory(local_device()))

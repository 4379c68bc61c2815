"""Counts a model's parameters and FLOPs on the meta device."""

from typing import NamedTuple

import torch
from torch import nn

from moe_train.checkpoint.reading import Checkpoint
from moe_train.config.job import Job
from moe_train.config.tree import Tree
from moe_train.data.tokenizer import named_tokenizer, vocabulary_size
from moe_train.models.building import backbone_config, empty_model
from moe_train.models.components import count_parameters, flops_per_token
from moe_train.models.moe_layer import moe_layers
from moe_train.planning.memory import Memory, Sizes, estimate_memory, optimizer_states
from moe_train.training.precision import best_precision


class Plan(NamedTuple):
    total_parameters: int
    active_parameters: int
    flops_per_token: int  # forward and backward
    checkpoint_bytes: int
    device: str
    precision: str
    ranks: int
    memory: dict[str, Memory]  # per rank, by layout
    deepspeed_layout: str
    deepspeed: Tree  # the JSON that it would get


def work_out(
    jobs: dict[str, Job], shown: str, device: str | None, origin: Checkpoint | None
) -> Plan:
    """`shown` is the layout whose DeepSpeed settings the plan gives."""
    here = "cuda" if torch.cuda.is_available() else "cpu"
    device = device or here
    for job in jobs.values():
        if job.config.train.precision == "auto":
            absent_gpu = device == "cuda" != here
            job.config.train.precision = (
                "bf16" if absent_gpu else best_precision(torch.device(device))
            )
    config = jobs[shown].config
    tokenizer = origin.tokenizer() if origin else named_tokenizer(config.data.tokenizer)
    vocabulary = config.data.vocab_size if tokenizer is None else vocabulary_size(tokenizer)
    # The attention kernel changes no size, and flash attention may not be installed here.
    sized = config.model_copy(
        update={"model": config.model.model_copy(update={"attention": "sdpa"})}
    )
    model = empty_model(backbone_config(sized, vocabulary))
    total, active = count_parameters(model)
    sizes = Sizes(
        total=total,
        experts=sum(_size(layer.experts) for layer in moe_layers(model)),
        block=max(map(_size, model.model.layers)),
        outside=total - _size(model.model.layers),
        vocabulary=vocabulary,
    )
    return Plan(
        total_parameters=total,
        active_parameters=active,
        flops_per_token=flops_per_token(model, config.data.seq_len),
        checkpoint_bytes=round(4 * total * (1 + optimizer_states(config, sizes))),
        device=device,
        precision=config.train.precision,
        ranks=jobs[shown].layout.ranks,
        memory={name: estimate_memory(job, sizes, device == "cuda") for name, job in jobs.items()},
        deepspeed_layout=shown,
        deepspeed=jobs[shown].deepspeed_settings(device == "cuda") or {},
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

"""Counts a model's parameters and FLOPs on the meta device."""

from typing import NamedTuple

import torch

from moe_train.config.job import Job
from moe_train.config.tree import Tree
from moe_train.models.architectures import frozen_source
from moe_train.models.counts import count_parameters, flops_per_token
from moe_train.training.precision import settle_precision
from moe_train.training.setup.memory_estimate import (
    Memory,
    Sizes,
    estimate_memory,
    optimizer_states,
)
from moe_train.training.setup.origin import Origin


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


def work_out(jobs: dict[str, Job], shown: str, device: str | None, origin: Origin) -> Plan:
    """`shown` is the layout whose DeepSpeed settings the plan gives."""
    here = "cuda" if torch.cuda.is_available() else "cpu"
    device = device or here
    on_gpu = device == "cuda"
    absent_gpu = on_gpu and here != "cuda"
    for config in (job.config for job in jobs.values()):
        config.model.dtype = config.model.dtype or origin.dtype()
        if absent_gpu and config.train.precision == "auto":
            config.train.precision = "bf16"
        settle_precision(config, torch.device(device))
    config = jobs[shown].config
    model = origin.model(config, origin.tokenizer(config))
    total, active = count_parameters(model)
    sizes = Sizes.of(model)
    saved = 4 * (total - sizes.narrow) + sizes.narrow_bytes
    saved = 4 * sizes.trained if frozen_source(model.config.to_diff_dict()) else saved
    return Plan(
        total_parameters=total,
        active_parameters=active,
        flops_per_token=flops_per_token(model, config.data.seq_len),
        checkpoint_bytes=round(saved + 4 * sizes.trained * optimizer_states(config, sizes)),
        device=device,
        precision=config.train.precision,
        ranks=jobs[shown].layout.ranks,
        memory={name: estimate_memory(job, sizes, on_gpu) for name, job in jobs.items()},
        deepspeed_layout=shown,
        deepspeed=jobs[shown].deepspeed_settings(on_gpu) or {},
    )

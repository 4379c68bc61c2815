"""Counts a model's parameters and FLOPs on the meta device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from moe_train.config.fields import Precision
from moe_train.config.schema import Config
from moe_train.config.training import BY_DEVICE
from moe_train.config.tree import Tree
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.models.architectures import frozen_source
from moe_train.models.counts import count_parameters, flops_per_token
from moe_train.tools.plan.fit import Device, Fit
from moe_train.tools.plan.ranking import Choice, command_for, rank_layouts
from moe_train.tools.plan.traffic import Links
from moe_train.training.memory_model import Memory, MemoryModel, ModelSizes
from moe_train.training.plan import ModelPlan
from moe_train.training.precision import settle_precision

Workloads = dict[str, Workload]  # by layout


class Method(NamedTuple):
    """A way to fine-tune."""

    settings: tuple[str, ...]  # the overrides that choose it
    fits: dict[str, Fit]  # by layout
    obstacle: str | None  # why it has none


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
    seq_len: int
    dtype: Precision | None  # of a pretrained model's weights
    device_memory: float | None  # bytes: of one GPU, or of the machine whose CPU all ranks share
    fits: dict[str, Fit]  # of the config as it is, by layout
    methods: dict[str, Method]  # for a pretrained model: full, lora and qlora
    ranking: list[Choice]  # of the layouts that the config can run on, from the best down
    command: str | None  # that trains on the best, unless it does not fit


def work_out(
    jobs_with: Callable[..., Workloads],
    methods: dict[str, tuple[str, ...]],
    shown: str,
    device: Device,
    model_plan: ModelPlan,
    links: Links,
    settings: list[str],
) -> Plan:
    """`jobs_with` takes more overrides. `shown` is the layout whose DeepSpeed settings it gives.

    `settings` are the config's source and overrides, as a command would have them.
    """
    whole = jobs_with()
    workloads = _largest(whole)
    config, on_gpu = workloads[shown].config, device.is_gpu
    files = model_plan.source.files if model_plan.source else None
    dtype = files.dtype() if files else config.model.dtype

    def method(overrides: tuple[str, ...]) -> Method:
        try:
            own = _settle(_largest(jobs_with(*overrides)), dtype, device)
            sizes = ModelSizes.of(_empty_model(model_plan, own[shown].config))
        except UserError as error:  # such as a missing extra, or widths that nf4 cannot take
            return Method(overrides, {}, str(error))
        return Method(
            overrides, {name: device.fit(workload, sizes) for name, workload in own.items()}, None
        )

    _settle(workloads, dtype, device)
    model = _empty_model(model_plan, config)
    total, active = count_parameters(model)
    sizes = ModelSizes.of(model)
    saved = 4 * (total - sizes.whole.narrow) + sizes.whole.narrow_bytes
    saved = 4 * sizes.whole.trained if frozen_source(model.config.to_diff_dict()) else saved
    workload = _settle(whole, dtype, device)[shown]
    nodes = workload.layout.ranks // links.ranks_per_node if on_gpu else 1
    ranking = rank_layouts(workload, model, device, links)
    fitting = ranking[0].verdict != "no"
    return Plan(
        total_parameters=total,
        active_parameters=active,
        flops_per_token=flops_per_token(model, config.data.seq_len),
        checkpoint_bytes=round(
            saved
            + 4 * sizes.whole.trained * MemoryModel(workload, sizes, on_gpu).optimizer_values()
        ),
        device=device.name,
        precision=config.train.precision,
        ranks=workloads[shown].layout.ranks,
        memory={
            name: MemoryModel(workload, sizes, on_gpu).estimate()
            for name, workload in workloads.items()
        },
        deepspeed_layout=shown,
        deepspeed=workloads[shown].deepspeed_settings(on_gpu) or {},
        seq_len=config.data.seq_len,
        dtype=dtype,
        device_memory=device.memory,
        fits={name: device.fit(workload, sizes) for name, workload in workloads.items()},
        methods={name: method(overrides) for name, overrides in methods.items()},
        ranking=ranking,
        command=command_for(ranking[0].layout, workload, settings, nodes) if fitting else None,
    )


def _largest(workloads: Workloads) -> Workloads:
    return {name: workload.largest_stage() for name, workload in workloads.items()}


def _settle(workloads: Workloads, dtype: Precision | None, device: Device) -> Workloads:
    """Changes their configs."""
    for config in (workload.config for workload in workloads.values()):
        config.model.dtype = dtype
        if device.is_gpu and not torch.cuda.is_available() and config.train.precision in BY_DEVICE:
            config.train.precision = "bf16"
        settle_precision(config, torch.device(device.name))
    return workloads


def _empty_model(plan: ModelPlan, config: Config) -> PreTrainedModel:
    """Return the model to count. A pretrained one's tokenizer is not fetched for that."""
    is_pretrained = plan.source is not None and plan.source.files is not None
    return plan.empty_model(config, None if is_pretrained else plan.tokenizer(config)).model

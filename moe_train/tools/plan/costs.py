"""Works out what a config will cost, from a model on the meta device."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from moe_train.config.fields import Precision
from moe_train.config.named_layouts import (
    SINGLE,
    WITHOUT_EXPERT_PARALLEL,
    expert_parallel_size,
    layout_name,
    parse_layout,
)
from moe_train.config.schema import Config
from moe_train.config.training import ALL_EXPERTS, WITHOUT_LORA
from moe_train.config.tree import Tree
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.memory.device import Device, Memory, Verdict
from moe_train.memory.estimate import MemoryModel
from moe_train.memory.fitting import least_memory, peak_of, this_device, with_fastest_offload
from moe_train.memory.sizes import ModelSizes
from moe_train.models.architectures import frozen_source
from moe_train.models.counts import count_parameters, flops_per_token
from moe_train.tools.plan.command import command_for
from moe_train.training.plan import plan_model
from moe_train.training.request import Request
from moe_train.training.search.layouts import Choice, rank_layouts
from moe_train.training.search.settings import Setting, SettingSearch
from moe_train.training.search.traffic import Links
from moe_train.training.search.variants import Measured, Variants, as_arguments, resets, with_lora


class Fit(NamedTuple):
    memory: Memory  # per rank, with the micro-batch that needs least
    verdict: Verdict | None  # None if the device's memory is unknown


class Method(NamedTuple):
    """A way to fine-tune."""

    settings: tuple[str, ...]  # the overrides that choose it
    fits: dict[str, Fit]  # by layout
    obstacle: str | None  # why it has none


class Costs(NamedTuple):
    """What `plan` finds."""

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
    command: str | None  # that trains with `setting`, unless it does not fit
    setting: Setting  # the best that fits, or else the one that comes closest
    safer: Setting | None  # one with room to spare, if that is tight
    faster: Setting | None  # one that does without offload, if that offloads
    host_memory: float | None  # bytes, of a node
    is_length_open: bool  # whether a run would fit `seq_len` to its data


class CostEstimator:
    """Compares a request on the usual parallelism strategies, for one kind of device."""

    def __init__(self, request: Request, ranks: int, deepspeed_layout: str, device: Device) -> None:
        """`deepspeed_layout` names the strategy whose DeepSpeed settings the result gives."""
        self._asked = request.layers.config()
        self._ranks = ranks
        self._deepspeed_layout = deepspeed_layout
        self._device = device
        self._model_plan = plan_model(
            request.on_layout(deepspeed_layout, ranks), fetch_weights=False
        )
        self._variants = Variants(self._model_plan, device)

    def estimate(self, links: Links, arguments: Sequence[str], keeps_engine: bool) -> Costs:
        """Return the costs.

        Args:
            arguments: the request's, as a command line would have them.
            keeps_engine: whether the user has chosen that DeepSpeed strategy.
        """
        device = self._device
        measured = self._variants.measure({})
        workload, model, sizes = measured
        stage = workload.largest_stage()
        parameters = count_parameters(model)
        workloads = self._workloads({}, sizes)
        methods = _fine_tuning_methods(self._model_plan.config)

        own = workload.layout if keeps_engine else None
        search = SettingSearch(self._variants, device, links, self._asked, own)
        setting = search.best()
        nodes = self._ranks // device.ranks_per_node
        fits = setting.verdict != "no"
        return Costs(
            total_parameters=parameters.total,
            active_parameters=parameters.active,
            flops_per_token=flops_per_token(model, stage.config.data.seq_len),
            checkpoint_bytes=_checkpoint_bytes(measured, device),
            device=device.name,
            precision=stage.config.train.precision,
            ranks=self._ranks,
            memory={name: peak_of(each, sizes, device) for name, each in workloads.items()},
            deepspeed_layout=self._deepspeed_layout,
            deepspeed=stage.deepspeed_settings(device.is_gpu) or {},
            seq_len=stage.config.data.seq_len,
            dtype=self._variants.dtype,
            device_memory=device.memory,
            fits=self._fits(workloads, sizes),
            methods={name: self._try_method(overrides) for name, overrides in methods.items()},
            ranking=rank_layouts(measured, device, links),
            command=command_for(setting, arguments, self._ranks, nodes) if fits else None,
            setting=setting,
            safer=search.with_room_to_spare() if setting.verdict == "tight" else None,
            faster=search.without_offload() if fits and setting.offloads else None,
            host_memory=device.host_memory if device.host_memory < math.inf else None,
            is_length_open=not self._asked.data.is_given("seq_len"),
        )

    def _try_method(self, overrides: Tree) -> Method:
        settings = as_arguments(overrides)
        try:
            sizes = self._variants.measure(overrides).sizes
        except UserError as error:  # such as a missing extra, or widths that nf4 cannot take
            return Method(settings, fits={}, obstacle=str(error))
        return Method(settings, self._fits(self._workloads(overrides, sizes), sizes), obstacle=None)

    def _fits(self, workloads: dict[str, Workload], sizes: ModelSizes) -> dict[str, Fit]:
        least = {name: least_memory(each, sizes, self._device) for name, each in workloads.items()}
        return {name: Fit(memory, self._device.verdict(memory)) for name, memory in least.items()}

    def _workloads(self, overrides: Tree, sizes: ModelSizes) -> dict[str, Workload]:
        """Return the request with those overrides on each usual strategy that can run it."""
        workloads = {}
        for name in self._layout_names():
            with suppress(UserError):  # training would refuse it
                workload = self._variants.workload(overrides, name)
                workloads[name] = with_fastest_offload(workload, sizes, self._device)
        return workloads

    def _layout_names(self) -> list[str]:
        _, _, parts = parse_layout(self._deepspeed_layout)
        names = [SINGLE, *(layout_name(engine, 1, parts) for engine in WITHOUT_EXPERT_PARALLEL)]
        experts = expert_parallel_size(self._model_plan.config, self._ranks)
        if experts > 1:
            names += [layout_name(engine, experts, parts) for engine in ("zero2", "zero3")]
        return [*names, self._deepspeed_layout]


def choose_device(name: str | None, gpu_memory: float | None, host_memory: float | None) -> Device:
    """Return the device that the arguments describe, or this machine's. Their memory is in GB."""
    if gpu_memory is not None:
        device = Device("cuda", gpu_memory * 1e9)
    elif name != "cpu" and torch.cuda.is_available():
        device = this_device(torch.device("cuda", 0))
    else:
        device = Device("cuda") if name == "cuda" else this_device(torch.device("cpu"))
    return device if host_memory is None else device._replace(host_memory=host_memory * 1e9)


def _checkpoint_bytes(measured: Measured, device: Device) -> int:
    workload, model, sizes = measured
    weights = sizes.whole.nbytes(4)
    if frozen_source(model.config.to_diff_dict()):  # the frozen weights stay where they are
        weights = 4 * sizes.whole.trained
    optimizer_values = MemoryModel(workload, sizes, device).optimizer_values()
    return round(weights + 4 * sizes.whole.trained * optimizer_values)


def _fine_tuning_methods(config: Config) -> dict[str, Tree]:
    """Return the overrides for full, LoRA and QLoRA, with any rank and format that were given."""
    model = config.model
    if not model.pretrained or (config.extension and config.extension.trains_alone):
        return {}
    unquantized = {"model.quantize": None} if model.quantize else {}
    on_device = {"model.offload": "auto"} if model.offload in ("cpu", "disk") else {}
    all_trained = resets(config.train, {"freeze": [], **ALL_EXPERTS, **WITHOUT_LORA})
    lora = with_lora(config.train)
    return {
        "full": all_trained | unquantized | on_device,
        "lora": lora | unquantized,
        "qlora": lora | {"model.quantize": model.quantize or "nf4"},
    }

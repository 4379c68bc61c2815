"""Works out what a config will cost, from a model on the meta device."""

import json
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from moe_train.config.fields import Precision
from moe_train.config.named_layouts import (
    SINGLE,
    WITHOUT_EXPERT_PARALLEL,
    expert_parallel_size,
    layout_name,
    parse_layout,
)
from moe_train.config.schema import Config
from moe_train.config.training import ALL_EXPERTS, BY_DEVICE, WITHOUT_LORA, TrainConfig
from moe_train.config.tree import Tree
from moe_train.config.workload import Workload
from moe_train.errors import UserError
from moe_train.memory.device import Device, Fit
from moe_train.memory.estimate import Memory, MemoryModel, ModelSizes
from moe_train.models.architectures import frozen_source
from moe_train.models.counts import count_parameters, flops_per_token
from moe_train.training.plan import plan_model
from moe_train.training.precision import settle_precision
from moe_train.training.request import Request
from moe_train.training.search.layouts import Choice, command_for, rank_layouts
from moe_train.training.search.traffic import Links

_DEFAULT_LORA_RANK = 16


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
    command: str | None  # that trains on the best, unless it does not fit


class CostEstimator:
    """Compares a request on the usual parallelism strategies, for one kind of device."""

    def __init__(self, request: Request, ranks: int, deepspeed_layout: str, device: Device) -> None:
        """`deepspeed_layout` names the strategy whose DeepSpeed settings the result gives."""
        self._request = request
        self._ranks = ranks
        self._deepspeed_layout = deepspeed_layout
        self._device = device
        self._model_plan = plan_model(
            request.on_layout(deepspeed_layout, ranks), fetch_weights=False
        )
        source = self._model_plan.source
        self._pretrained_files = source.files if source else None
        self._dtype = self._model_plan.config.model.dtype
        if self._dtype is None and self._pretrained_files:
            self._dtype = self._pretrained_files.dtype()

    def estimate(self, links: Links, arguments: list[str]) -> Costs:
        """Return the costs. `arguments` are the request's, as a command line would have them."""
        device = self._device
        workloads = self._workloads()
        stages = {name: workload.largest_stage() for name, workload in workloads.items()}
        workload = workloads[self._deepspeed_layout]
        stage = stages[self._deepspeed_layout]
        model = self._empty_model(stage.config)
        sizes = ModelSizes.of(model)
        parameters = count_parameters(model)
        memory_models = {
            name: MemoryModel(each, sizes, device.is_gpu) for name, each in stages.items()
        }
        optimizer_values = memory_models[self._deepspeed_layout].optimizer_values()
        methods = _fine_tuning_methods(self._model_plan.config)

        ranking = rank_layouts(workload, model, device, links)
        command = None
        if ranking[0].verdict != "no":
            nodes = self._ranks // links.ranks_per_node if device.is_gpu else 1
            command = command_for(ranking[0].layout, workload, arguments, nodes)
        return Costs(
            total_parameters=parameters.total,
            active_parameters=parameters.active,
            flops_per_token=flops_per_token(model, stage.config.data.seq_len),
            checkpoint_bytes=_checkpoint_bytes(model, sizes, optimizer_values),
            device=device.name,
            precision=stage.config.train.precision,
            ranks=self._ranks,
            memory={name: memory.estimate() for name, memory in memory_models.items()},
            deepspeed_layout=self._deepspeed_layout,
            deepspeed=stage.deepspeed_settings(device.is_gpu) or {},
            seq_len=stage.config.data.seq_len,
            dtype=self._dtype,
            device_memory=device.memory,
            fits=self._fits(workloads, sizes),
            methods={name: self._try_method(overrides) for name, overrides in methods.items()},
            ranking=ranking,
            command=command,
        )

    def _try_method(self, overrides: tuple[str, ...]) -> Method:
        try:
            workloads = self._workloads(*overrides)
            config = workloads[self._deepspeed_layout].largest_stage().config
            model = self._empty_model(config)
        except UserError as error:  # such as a missing extra, or widths that nf4 cannot take
            return Method(overrides, fits={}, obstacle=str(error))
        return Method(overrides, self._fits(workloads, ModelSizes.of(model)), obstacle=None)

    def _empty_model(self, config: Config) -> PreTrainedModel:
        """Return the model to count. A pretrained one's tokenizer is not fetched for that."""
        tokenizer = None if self._pretrained_files else self._model_plan.tokenizer(config)
        return self._model_plan.empty_model(config, tokenizer).model

    def _fits(self, workloads: dict[str, Workload], sizes: ModelSizes) -> dict[str, Fit]:
        return {
            name: self._device.fit(workload.largest_stage(), sizes)
            for name, workload in workloads.items()
        }

    def _workloads(self, *overrides: str) -> dict[str, Workload]:
        """Return the request with those overrides on each strategy, with its precision settled."""
        request = self._request.with_overrides(*overrides)
        from_model = self._model_plan.model_settings(request.layers.config())
        workloads = {}
        for name in self._layout_names():
            workloads[name] = request.on_layout(name, self._ranks).workload(from_model)
            self._settle_precision(workloads[name].config)
        return workloads

    def _layout_names(self) -> list[str]:
        _, _, parts = parse_layout(self._deepspeed_layout)
        names = [SINGLE, *(layout_name(engine, 1, parts) for engine in WITHOUT_EXPERT_PARALLEL)]
        experts = expert_parallel_size(self._model_plan.config, self._ranks)
        if experts > 1:
            names += [layout_name(engine, experts, parts) for engine in ("zero2", "zero3")]
        return [*names, self._deepspeed_layout]

    def _settle_precision(self, config: Config) -> None:
        config.model.dtype = self._dtype
        is_absent_gpu = self._device.is_gpu and not torch.cuda.is_available()
        if is_absent_gpu and config.train.precision in BY_DEVICE:
            config.train.precision = "bf16"
        settle_precision(config, torch.device(self._device.name))


def _checkpoint_bytes(model: PreTrainedModel, sizes: ModelSizes, optimizer_values: float) -> int:
    weights = sizes.whole.nbytes(4)
    if frozen_source(model.config.to_diff_dict()):  # the frozen weights stay where they are
        weights = 4 * sizes.whole.trained
    return round(weights + 4 * sizes.whole.trained * optimizer_values)


def _fine_tuning_methods(config: Config) -> dict[str, tuple[str, ...]]:
    """Return the overrides for full, LoRA and QLoRA, with any rank and format that were given."""
    model = config.model
    if not model.pretrained or (config.extension and config.extension.trains_alone):
        return {}
    nothing_frozen = _resets(config.train, {"freeze": [], **ALL_EXPERTS})
    unquantized = ("model.quantize=null",) if model.quantize else ()
    lora = (*nothing_frozen, f"train.lora.rank={config.train.lora.rank or _DEFAULT_LORA_RANK}")
    return {
        "full": (*nothing_frozen, *_resets(config.train, WITHOUT_LORA), *unquantized),
        "lora": (*lora, *unquantized),
        "qlora": (*lora, f"model.quantize={model.quantize or 'nf4'}"),
    }


def _resets(train: TrainConfig, values: Tree) -> tuple[str, ...]:
    """Return overrides that give these values to those keys that are not at their defaults."""
    changed = train.model_dump(exclude_defaults=True)
    return tuple(f"train.{key}={json.dumps(values[key])}" for key in values if key in changed)

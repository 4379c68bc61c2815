"""A request under other overrides, as far as it can be known without its weights and its data."""

import json
from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import PreTrainedModel

from moe_train.config.fields import Precision
from moe_train.config.training import ALL_EXPERTS, BY_DEVICE, TrainConfig
from moe_train.config.tree import Tree
from moe_train.config.workload import Workload
from moe_train.memory.device import Device
from moe_train.memory.sizes import ModelSizes
from moe_train.training.precision import settle_precision

if TYPE_CHECKING:  # a plan refuses a run, and so imports the search
    from moe_train.training.plan import ModelPlan

_DEFAULT_LORA_RANK = 16


class Measured(NamedTuple):
    workload: Workload  # whose precision is settled
    model: PreTrainedModel  # empty
    sizes: ModelSizes


class Variants:
    """Builds and measures variants of one request. Their overrides are dotted keys with values."""

    def __init__(self, plan: "ModelPlan", device: Device, settled: Tree | None = None) -> None:
        """`settled` has what a run has found out since it was requested, such as its length."""
        self._plan = plan
        self._device = device
        self._request = plan.request.with_overrides(*as_arguments(settled or {}))
        self._files = plan.source.files if plan.source else None
        self._has_adapters = bool(plan.source and plan.source.added)
        self._measured: dict[str, Measured] = {}
        self.dtype: Precision | None = plan.config.model.dtype  # of a pretrained model's weights
        if self.dtype is None and self._files:
            self.dtype = self._files.dtype()

    @property
    def may_change_method(self) -> bool:
        """Whether the run may train other weights, or hold them in another format."""
        config = self._plan.config
        trains_alone = config.extension and config.extension.trains_alone
        return config.is_fine_tune and not (self._plan.start.continues or trains_alone)

    @property
    def is_published_quantized(self) -> bool:
        return bool(self._files and self._files.is_quantized)

    def workload(self, overrides: Tree, layout: str | None = None) -> Workload:
        """Return a variant's workload, on the request's own strategy or on a named one."""
        request = self._request.with_overrides(*as_arguments(overrides))
        from_model = self._plan.model_settings(request.layers.config())
        if layout:
            request = request.on_layout(layout, request.layout.ranks)
        workload = request.workload(from_model)
        config = workload.config
        config.model.dtype = self.dtype
        is_absent_gpu = self._device.is_gpu and not torch.cuda.is_available()
        if is_absent_gpu and config.train.precision in BY_DEVICE:
            config.train.precision = "bf16"
        settle_precision(config, torch.device(self._device.name))
        return workload

    def measure(self, overrides: Tree) -> Measured:
        """Return a variant with its model. A pretrained one's tokenizer is not fetched for that."""
        workload = self.workload(overrides)
        config = workload.copy().largest_stage().config
        if self._files and not self._has_adapters:  # only a tokenizer could give it token rows
            config.train.lora.train_tokens = False
        key = config.model_dump_json()
        if key not in self._measured:
            tokenizer = None if self._files else self._plan.tokenizer(config)
            model = self._plan.empty_model(config, tokenizer).model
            self._measured[key] = Measured(workload, model, ModelSizes.of(model))
        return self._measured[key]


def with_lora(train: TrainConfig) -> Tree:
    """Return the overrides that have a run train adapters, with any rank that it has."""
    other_methods = resets(train, {"freeze": [], **ALL_EXPERTS})
    return other_methods | {"train.lora.rank": train.lora.rank or _DEFAULT_LORA_RANK}


def resets(train: TrainConfig, values: Tree) -> Tree:
    """Return overrides that give these values to those keys that are not at their defaults."""
    changed = train.model_dump(exclude_defaults=True)
    return {f"train.{key}": value for key, value in values.items() if key in changed}


def as_arguments(overrides: Tree) -> tuple[str, ...]:
    return tuple(f"{key}={as_text(value)}" for key, value in overrides.items())


def as_text(value: object) -> str:
    """Return a value as it is written in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)

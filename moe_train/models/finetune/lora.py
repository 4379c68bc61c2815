"""LoRA: peft's layers for matrices, and for experts' stacks, factors that the expert op takes."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_train.config.lora import LoraConfig
from moe_train.config.schema import Config
from moe_train.extras import import_extra, load_bitsandbytes
from moe_train.models.builder import without_memory
from moe_train.models.finetune.lora_targets import find_targets
from moe_train.models.hooks import is_customised
from moe_train.models.moe.experts import (
    INITIAL,
    Experts,
    factor_names,
    initial_factor,
    is_adapter_tensor,
)
from moe_train.seeds import derive_seed
from moe_train_kernels.precision import product_dtype

PEFT_NAME = "default"  # that peft gives a model's only adapter
_PEFT_FACTORS = f"lora_A.{PEFT_NAME}.weight", f"lora_B.{PEFT_NAME}.weight"


class Adapter(NamedTuple):
    """The adapter of one weight, which adds `scale * B @ A` to it."""

    a: str  # the name of A [..., rank, in]
    b: str  # the name of B [..., out, rank]
    is_transposed: bool  # the weight is [..., in, out]
    rank: int
    scale: float
    experts: Experts | None  # whose stack the weight is
    left_out: slice | None  # the outputs that it leaves alone

    def change(self, a: Tensor, b: Tensor) -> Tensor:
        """Return what these factors add to the weight."""
        product = self.scale * b @ a
        return product.mT if self.is_transposed else product


def find_adapters(
    model: PreTrainedModel, lora: LoraConfig, stored: Container[str] | None = None
) -> dict[str, Adapter]:
    """Return the adapters that the settings give a model without any, by their weights' names.

    Args:
        stored: the names of a saved adapter's tensors. A weight that it lacks then gets none.
    """
    adapters = {}
    for name, (experts, left_out) in find_targets(model, lora.targets).items():
        path, _, stack = name.rpartition(".")
        a, b = factor_names(stack) if experts else _PEFT_FACTORS
        if stored is not None and f"{path}.{a}" not in stored:
            continue
        is_conv1d = isinstance(model.get_submodule(path), Conv1D)
        rank, alpha = lora.rank_and_alpha(name)
        adapters[name] = Adapter(
            a=f"{path}.{a}",
            b=f"{path}.{b}",
            is_transposed=experts.is_transposed if experts else is_conv1d,
            rank=rank,
            scale=alpha / rank,
            experts=experts,
            left_out=left_out,
        )
    return adapters


def add_adapters(
    model: PreTrainedModel, lora: LoraConfig, stored: Container[str] | None = None
) -> dict[str, Adapter]:
    """Add the adapters of `find_adapters` to an empty model, and return them."""
    adapters = find_adapters(model, lora, stored)
    for name, adapter in adapters.items():
        path, _, stack = name.rpartition(".")
        if adapter.experts:
            _adapt_stack(adapter.experts, stack, adapter, lora.dropout)
        else:
            _adapt_matrix(model, path, adapter, lora.dropout)
    return adapters


def _adapt_stack(experts: Experts, name: str, adapter: Adapter, dropout: float) -> None:
    stack = experts.stacks()[name]
    count, outputs, inputs = (stack.mT if adapter.is_transposed else stack).shape
    shapes = (count, adapter.rank, inputs), (count, outputs, adapter.rank)
    for factor, shape in zip(factor_names(name), shapes, strict=True):
        experts.holder.register_parameter(factor, nn.Parameter(torch.empty(shape, device="meta")))
    experts.lora_scales[name] = adapter.scale
    if adapter.left_out:
        experts.lora_left_out[name] = adapter.left_out
    if dropout:
        experts.lora_dropout[name] = torch.ones(count, 1, inputs)


def _adapt_matrix(model: nn.Module, path: str, adapter: Adapter, dropout: float) -> None:
    peft = import_extra("peft", "lora")  # its layer alone imports no bitsandbytes, which is 45 MB
    config = peft.LoraConfig(r=adapter.rank, fan_in_fan_out=adapter.is_transposed)
    with without_memory():
        wrapper = peft.tuners.lora.Linear(
            model.get_submodule(path),
            PEFT_NAME,
            config,
            r=adapter.rank,
            is_target_conv_1d_layer=adapter.is_transposed,
        )
    wrapper.lora_A[PEFT_NAME] = _Factor(wrapper.in_features, adapter.rank)
    wrapper.lora_B[PEFT_NAME] = _Factor(adapter.rank, wrapper.out_features)
    wrapper.scaling[PEFT_NAME] = adapter.scale
    # One cast for the weight and the adapter. Left to peft and autocast, each keeps its own copy.
    wrapper.cast_input_dtype_enabled = False
    wrapper.register_forward_pre_hook(_cast_input)
    if dropout:
        wrapper.lora_dropout[PEFT_NAME] = _Dropout(wrapper.in_features)
    model.set_submodule(path, wrapper)


def _cast_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(argument.to(product_dtype(argument)) for argument in arguments)


def is_adapted_matrix(module: nn.Module) -> bool:
    """Return whether a module is the layer that `add_adapters` puts around a matrix."""
    factors = getattr(module, "lora_A", None)
    return isinstance(factors, nn.ModuleDict) and _Factor in map(type, factors.values())


def plain_factors(wrapper: Any) -> tuple[Tensor, Tensor, float] | None:
    """Return A, B and the scale of an adapted matrix, if all it does now is to add their product.

    It does more or less with dropout, under ZeRO-3's hooks, or after a user has changed it.
    """
    if wrapper.training or wrapper.merged or wrapper.disable_adapters:
        return None
    if wrapper.active_adapters != [PEFT_NAME]:
        return None
    a = wrapper.lora_A[PEFT_NAME]
    b = wrapper.lora_B[PEFT_NAME]
    if any(type(x) is not _Factor or x.is_rewound or is_customised(x) for x in (a, b)):
        return None
    return a.weight, b.weight, wrapper.scaling[PEFT_NAME]


class _Factor(nn.Linear):
    """One of the two factors of a matrix's adapter."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.is_rewound = False

    def forward(self, inputs: Tensor) -> Tensor:
        weight = initial_factor(self, "weight") if self.is_rewound else self.weight
        return nn.functional.linear(inputs, weight)


class _Dropout(nn.Module):
    """Drops the input features that `draw_dropout` has chosen for this step."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.mask = torch.ones(features)
        self.is_rewound = False

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.mask.to(inputs) if self.training and not self.is_rewound else inputs


def draw_dropout(model: nn.Module, config: Config, step: int, device: torch.device) -> None:
    """Choose the input features that each adapter drops in this step, for all of its tokens.

    So the masks do not depend on how ranks share the batch, and the expert op needs none: a mask on
    the features is one on the columns of A.
    """
    rate = config.train.lora.dropout
    if not rate:
        return
    generator = torch.Generator().manual_seed(derive_seed(config.run.seed, "lora dropout", step))

    def next_mask(mask: Tensor) -> Tensor:
        is_kept = torch.rand(mask.shape, generator=generator) >= rate
        return (is_kept / (1 - rate)).to(device, non_blocking=True)

    for module in model.modules():
        if isinstance(module, _Dropout):
            module.mask = next_mask(module.mask)
        elif isinstance(module, Experts):
            masks = module.lora_dropout.items()
            module.lora_dropout = {name: next_mask(mask) for name, mask in masks}


def add_initial_factors(model: nn.Module) -> None:
    """Give each factor in an empty model a frozen twin, which keeps the value that it starts with.

    Engines shard the twins and checkpoints save them, as they do any frozen weight.
    """
    twins: dict[Tensor, nn.Parameter] = {}  # tied matrices share their token rows
    for name, factor in list(model.named_parameters(remove_duplicate=False)):
        if is_adapter_tensor(name):
            path, _, attribute = name.rpartition(".")
            twin = twins.setdefault(factor, nn.Parameter(torch.empty_like(factor), False))
            model.get_submodule(path).register_parameter(attribute + INITIAL, twin)


@contextmanager
def adapters_rewound(model: nn.Module) -> Iterator[None]:
    """Have the model compute with its adapters as they began, and without their dropout.

    Adapters that began at zero still run, since sharded engines expect the same calls in each pass.
    """
    modules: list[Any] = [module for module in model.modules() if "is_rewound" in vars(module)]
    for module in modules:
        module.is_rewound = True
    try:
        yield
    finally:
        for module in modules:
            module.is_rewound = False


def import_peft() -> ModuleType:
    """Return peft, ready to wrap whole models."""
    if find_spec("bitsandbytes"):  # before peft imports it its own way
        load_bitsandbytes()
    return import_extra("peft", "lora")


def peft_names(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    """Return peft's name for each factor. It wraps a module once for each adapted weight in it."""
    names = {}
    wrappers = Counter[str]()
    for weight, adapter in reversed(list(adapters.items())):
        path = weight.rpartition(".")[0]
        for ours, theirs in zip((adapter.a, adapter.b), _PEFT_FACTORS, strict=True):
            names[ours] = f"{path}{'.base_layer' * wrappers[path]}.{theirs}"
        wrappers[path] += 1
    return names


def to_peft(name: str, factor: Tensor) -> Tensor:
    """Return a factor as peft stores it: a stack's A as [E * r, in], and its B as [out, r * E]."""
    if factor.ndim == 2:
        return factor
    if ".lora_A" in name:
        return factor.flatten(0, 1)
    return factor.permute(1, 2, 0).flatten(1).contiguous()

"""LoRA: peft's layers for matrices, and for experts' stacks, factors that the expert op takes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_train.config.lora import LoraConfig
from moe_train.errors import UserError
from moe_train.extras import import_extra
from moe_train.models.builder import without_memory
from moe_train.models.components import HIDDEN, dissect
from moe_train.models.moe.experts import Experts, factor_names
from moe_train_kernels.precision import product_dtype
from moe_train_kernels.quantization import load_bitsandbytes

_PEFT_NAME = "default"
_PEFT_FACTORS = f"lora_A.{_PEFT_NAME}.weight", f"lora_B.{_PEFT_NAME}.weight"


class Adapter(NamedTuple):
    """The names of its factors."""

    a: str
    b: str
    is_transposed: bool  # the weight is [..., in, out]

    def change(self, a: Tensor, b: Tensor, lora: LoraConfig) -> Tensor:
        """What it adds to its weight."""
        product = lora.alpha / lora.rank * b @ a
        return product.mT if self.is_transposed else product


def add_adapters(model: PreTrainedModel, lora: LoraConfig) -> dict[str, Adapter]:
    """To an empty model. They are returned by the names that their weights had."""
    adapters = {}
    for name, experts in _chosen(model, lora.targets).items():
        path, _, own = name.rpartition(".")
        if experts:
            factors, transposed = _adapt_stack(experts, own, lora), experts.is_transposed
        else:
            transposed = isinstance(model.get_submodule(path), Conv1D)
            factors = _adapt_matrix(model, path, transposed, lora)
        adapters[name] = Adapter(f"{path}.{factors[0]}", f"{path}.{factors[1]}", transposed)
    return adapters


def _adapt_stack(experts: Experts, name: str, lora: LoraConfig) -> tuple[str, str]:
    stack = experts.stacks()[name]
    count, rows, columns = (stack.mT if experts.is_transposed else stack).shape
    shapes = (count, lora.rank, columns), (count, rows, lora.rank)
    for factor, shape in zip(factor_names(name), shapes, strict=True):
        experts.holder.register_parameter(factor, nn.Parameter(torch.empty(shape, device="meta")))
    experts.lora_scale = lora.alpha / lora.rank
    return factor_names(name)


def _adapt_matrix(
    model: nn.Module, path: str, transposed: bool, lora: LoraConfig
) -> tuple[str, str]:
    peft, sizes = import_peft(), {"r": lora.rank, "lora_alpha": lora.alpha}
    config, module = peft.LoraConfig(**sizes, fan_in_fan_out=transposed), model.get_submodule(path)
    with without_memory():
        wrapper = peft.tuners.lora.Linear(
            module, _PEFT_NAME, config, is_target_conv_1d_layer=transposed, **sizes
        )
    # One cast for the weight and the adapter. Left to peft and autocast, each keeps its own copy.
    wrapper.cast_input_dtype_enabled = False
    wrapper.register_forward_pre_hook(_cast_input)
    model.set_submodule(path, wrapper)
    return _PEFT_FACTORS


def _cast_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.to(product_dtype(x)) for x in arguments)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """They still run, at a scale of 0, since sharded engines expect the same calls in each pass."""
    modules = list(model.modules())
    scales = [(vars(m), "lora_scale") for m in modules if isinstance(m, Experts)]
    scales += [(vars(m)["scaling"], _PEFT_NAME) for m in modules if hasattr(m, "lora_A")]
    before = [owner[key] for owner, key in scales]
    for owner, key in scales:
        owner[key] = 0.0
    try:
        yield
    finally:
        for (owner, key), scale in zip(scales, before, strict=True):
            owner[key] = scale


def import_peft() -> ModuleType:
    if find_spec("bitsandbytes"):  # before peft imports it its own way
        load_bitsandbytes()
    return import_extra("peft", "lora")


def _chosen(model: PreTrainedModel, targets: list[str] | None) -> dict[str, Experts | None]:
    """The weights' names, and for a stack the experts that it belongs to."""
    components, eligible = dissect(model).components, {}
    stacks = {m.holder: m for m in model.modules() if isinstance(m, Experts)}
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_stack = parameter.ndim == 3 and owner in stacks
        is_matrix = parameter.ndim == 2 and isinstance(owner, nn.Linear | Conv1D)
        if components[name] in HIDDEN and (is_stack or is_matrix):
            eligible[name] = stacks.get(owner)

    def matches(name: str, target: str) -> bool:
        module = f".{name}".removesuffix(".weight")
        return target == components[name] or module.endswith(f".{target}")

    for target in targets or ():
        if not any(matches(name, target) for name in eligible):
            ends = (name.removesuffix(".weight").rpartition(".")[2] for name in eligible)
            choices = dict.fromkeys([*(components[name] for name in eligible), *ends])
            raise UserError(
                f"train.lora.targets has {target}, which matches no weight that LoRA can adapt; "
                f"choose from {', '.join(choices)}"
            )
    return {
        name: stack
        for name, stack in eligible.items()
        if not targets or any(matches(name, target) for target in targets)
    }


def peft_names(adapters: Mapping[str, Adapter]) -> dict[str, str]:
    """What peft calls their factors. It wraps a module once for each of its adapted weights."""
    names, wrappers = {}, Counter[str]()
    for weight, adapter in reversed(list(adapters.items())):
        path = weight.rpartition(".")[0]
        for ours, theirs in zip(adapter[:2], _PEFT_FACTORS, strict=True):
            names[ours] = f"{path}{'.base_layer' * wrappers[path]}.{theirs}"
        wrappers[path] += 1
    return names


def to_peft(name: str, factor: Tensor) -> Tensor:
    """peft has a stack's A as [E * r, in], and its B as [out, r * E]."""
    if factor.ndim == 2:
        return factor
    return (
        factor.flatten(0, 1)
        if ".lora_A" in name
        else factor.permute(1, 2, 0).flatten(1).contiguous()
    )


def from_peft(name: str, factor: Tensor, rank: int) -> Tensor:
    if ".lora_A" in name:
        return factor.unflatten(0, (-1, rank))
    return factor.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()

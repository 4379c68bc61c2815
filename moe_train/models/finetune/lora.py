"""LoRA: peft's layers for matrices, and for experts' stacks, factors that the expert op takes."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from moe_train.config.lora import LoraConfig
from moe_train.config.schema import Config
from moe_train.extras import import_extra
from moe_train.models.builder import without_memory
from moe_train.models.finetune.lora_targets import find_targets
from moe_train.models.moe.experts import Experts, factor_names
from moe_train.seeds import derive_seed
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


def add_adapters(
    model: PreTrainedModel, lora: LoraConfig, stored: Container[str] | None = None
) -> dict[str, Adapter]:
    """Add them to an empty model, and return them by the names that their weights had.

    Args:
        stored: the keys of a checkpoint's tensors, if the adapters are to be those that it has.
    """

    def was_adapted(weight: str) -> bool:
        path, _, stack = weight.rpartition(".")
        factors = factor_names(stack)[0], _PEFT_FACTORS[0]
        return stored is None or any(f"model/{path}.{factor}" in stored for factor in factors)

    adapters = {}
    for name, (experts, left_out) in find_targets(model, lora.targets, was_adapted).items():
        path, _, stack = name.rpartition(".")
        if experts:
            factors, transposed = _adapt_stack(experts, stack, lora), experts.is_transposed
            if left_out:
                experts.lora_left_out[stack] = left_out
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
    if lora.dropout:
        experts.lora_dropout[name] = torch.ones(count, 1, columns)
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
    if lora.dropout:
        wrapper.lora_dropout[_PEFT_NAME] = _Dropout(wrapper.in_features)
    model.set_submodule(path, wrapper)
    return _PEFT_FACTORS


def _cast_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.to(product_dtype(x)) for x in arguments)


class _Dropout(nn.Module):
    """Drops the input features that `draw_dropout` has chosen for this step."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.factors = torch.ones(features)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factors.to(inputs) if self.training else inputs


def draw_dropout(model: nn.Module, config: Config, step: int, device: torch.device) -> None:
    """Choose the input features that each adapter drops in this step, for all of its tokens.

    So the masks do not depend on how ranks share the batch, and the expert op needs none: a mask on
    the features is one on the columns of A.
    """
    if not (rate := config.train.lora.dropout):
        return
    generator = torch.Generator().manual_seed(derive_seed(config.run.seed, "lora dropout", step))

    def drawn(like: Tensor) -> Tensor:
        is_kept = torch.rand(like.shape, generator=generator) >= rate
        return (is_kept / (1 - rate)).to(device, non_blocking=True)

    for module in model.modules():
        if isinstance(module, _Dropout):
            module.factors = drawn(module.factors)
        elif isinstance(module, Experts):
            module.lora_dropout = {name: drawn(old) for name, old in module.lora_dropout.items()}


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """They still run, at a scale of 0, since sharded engines expect the same calls in each pass."""
    modules = list(model.modules())
    scales = [(vars(m), "lora_scale") for m in modules if "lora_scale" in vars(m)]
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

"""Computes peft's LoRA layers inside our ops. The layers and their parameters stay peft's."""

import sys
from typing import Any

from torch import Tensor, nn

from moe_train.fusion.experts import stack_of
from moe_train.models.hooks import is_customised
from moe_train.patching import attach
from moe_train_kernels.linear import frozen_linear


def fuse_adapters(model: nn.Module) -> None:
    """Give each of peft's LoRA layers on a linear layer or on fused experts a new `forward`."""
    layers = sys.modules.get("peft.tuners.lora.layer")
    if layers is None:  # so the model has none
        return
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is layers.Linear:
            attach(module, forward=_adapted_linear)
        elif type(module) is layers.ParamWrapper and _adapts_fused_stack(module):
            attach(module, forward=_adapted_experts)


def _adapts_fused_stack(wrapper: Any) -> bool:
    stack = stack_of(wrapper.get_base_layer())
    if stack is None or stack.why_unfused:
        return False
    return wrapper.parameter_name in stack.variant.matrices


def _sole_adapter(layer: Any, options: dict[str, Any]) -> str | None:
    """Return the adapter's name, if all that the layer does in this call is to add one product."""
    if layer.merged or layer.disable_adapters or "adapter_names" in options:
        return None
    names: list[str] = [name for name in layer.active_adapters if name in layer.lora_A]
    return names[0] if len(names) == 1 and names[0] not in layer.lora_variant else None


def _adapted_experts(wrapper: Any, *args: Any, **options: Any) -> Any:
    """Hand the factors to the op. peft would add their product to a copy of the whole stack."""
    name = _sole_adapter(wrapper, options)
    stack = stack_of(wrapper.get_base_layer())
    if name is None or stack is None:
        return type(wrapper).forward(wrapper, *args, **options)
    left, right, scale = wrapper.get_delta_factors(name)  # of the stack as it is stored
    a, b = (left.mT, right.mT) if stack.is_transposed else (right, left)
    with stack.adapted(wrapper.parameter_name, a.contiguous(), b.contiguous(), scale):
        return wrapper.base_layer(*args, **options)


def _adapted_linear(layer: Any, inputs: Tensor, *args: Any, **options: Any) -> Any:
    name = _sole_adapter(layer, options)
    if name is None or args or options or not _is_plain(layer, name):
        return type(layer).forward(layer, inputs, *args, **options)
    base = layer.base_layer
    factors = layer.lora_A[name].weight, layer.lora_B[name].weight
    return frozen_linear(inputs, base.weight, base.bias, factors, layer.scaling[name])


def _is_plain(layer: Any, name: str) -> bool:
    """Return whether the layer's three matrices may be multiplied without calling their modules."""
    base, a, b = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    for module in base, a, b:
        if type(module) is not nn.Linear or is_customised(module):
            return False
        if type(module.weight) is not nn.Parameter:
            return False
    drops = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
    return not (drops or base.weight.requires_grad or b.bias is not None)

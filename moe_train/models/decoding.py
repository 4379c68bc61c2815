"""Has a model's dense layers use our op for a few tokens while it decodes on a CPU.

That op reads a weight once, in the dtype or format that it has, and adds the bias and an adapter as
it goes. A token's result does not depend on its batch. On a GPU, torch's matmuls do as well.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_train.models.finetune.lora import is_adapted_matrix, plain_factors
from moe_train.models.finetune.narrow_weights import NarrowLinear
from moe_train.models.held_weights import weight_of
from moe_train.models.hooks import is_customised
from moe_train.models.moe.routed_layer import moe_layers
from moe_train.patching import replaced
from moe_train_kernels.linear import frozen_linear

_LINEARS = nn.Linear, NarrowLinear


@contextmanager
def fused_projections(model: nn.Module) -> Iterator[None]:
    """Have each linear layer, with any adapter, be one call of the op when it needs no gradient.

    Routers are left alone, since steering finds their logits by torch's own matmul.
    """
    routers = [router for layer in moe_layers(model) for router in layer.router_modules]
    left_alone = {module for router in routers for module in router.modules()}
    with ExitStack() as stack:
        for module in model.modules():
            if module in left_alone or "forward" in vars(module):
                continue
            if isinstance(module, nn.Linear) and type(module) in _LINEARS:
                stack.enter_context(replaced(module, "forward", partial(_project, module)))
            elif is_adapted_matrix(module) and type(module.base_layer) in _LINEARS:
                left_alone.add(module.get_submodule("base_layer"))
                stack.enter_context(replaced(module, "forward", partial(_project_adapted, module)))
        yield


def _project(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not _suits_op(layer, inputs):
        return type(layer).forward(layer, inputs)
    return frozen_linear(inputs, weight_of(layer, "weight"), layer.bias)


def _project_adapted(wrapper: Any, inputs: Tensor) -> Any:
    base = wrapper.base_layer
    factors = plain_factors(wrapper)
    if factors is None or is_customised(base) or not _suits_op(base, inputs):
        return type(wrapper).forward(wrapper, inputs)
    a, b, scale = factors
    return frozen_linear(inputs, weight_of(base, "weight"), base.bias, (a, b), scale)


def _suits_op(layer: nn.Linear, inputs: Tensor) -> bool:
    """Return whether the op can stand in. A subclass of tensors may have a matmul of its own."""
    is_plain = type(layer.weight) in (nn.Parameter, Tensor) and type(inputs) is Tensor
    return is_plain and inputs.is_cpu and not torch.is_grad_enabled()

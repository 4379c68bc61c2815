"""Holds frozen weights in 16, 8 or 4 bits, and expands each only while it is multiplied."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from moe_train.errors import UserError
from moe_train.models.components import HIDDEN, dissect, working_dtype
from moe_train.models.moe.experts import Experts
from moe_train_kernels.precision import product_dtype
from moe_train_kernels.quantization import (
    FORMATS,
    NF4_BLOCK,
    expand,
    load_bitsandbytes,
    stored_width,
)


class NarrowLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = _FrozenProduct.apply(inputs.to(product_dtype(inputs)), self.weight)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _FrozenProduct(torch.autograd.Function):
    """Backward expands the weight again, so that no wide copy is kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return linear(inputs, expand(weight, inputs.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ expand(ctx.saved_tensors[0], grad.dtype), None


def require_quantization() -> None:
    try:
        load_bitsandbytes()
    except ImportError as error:
        raise UserError(f"model.quantize: {error}; pip install '.[quantize]'") from error


def narrow_frozen(model: nn.Module, dtype: torch.dtype, quantize: str | None) -> None:
    """In an empty model. The blocks' frozen matrices are quantised, and others get `dtype`.

    Routers and norms stay as they are, and so does what a module of an unknown class holds.
    """
    narrow = {
        weight: nn.Parameter(torch.empty(shape, dtype=own, device="meta"), requires_grad=False)
        for weight, (shape, own) in _stored_forms(model, dtype, quantize).items()
        if own != weight.dtype
    }
    if quantize:
        require_quantization()
        if all(weight.is_floating_point() for weight in narrow.values()):
            raise UserError(
                "model.quantize finds no frozen matrix to quantise; set train.lora.rank, and do "
                "not unfreeze them all"
            )
    for path, module in list(model.named_modules()):
        own = {name: narrow[p] for name, p in module.named_parameters(recurse=False) if p in narrow}
        if own and type(module) is nn.Linear:
            bias, module = (
                module.bias,
                NarrowLinear(module.in_features, module.out_features, device="meta"),
            )
            module.bias = bias
            model.set_submodule(path, module)
        if own and type(module) is nn.Embedding:
            module.register_forward_hook(partial(_widen, model))
        for name, weight in own.items():
            module.register_parameter(name, weight)


def narrowable(model: nn.Module) -> dict[str, Tensor]:
    """The weights that we can hold in fewer bits, if they are frozen."""
    components = dissect(model).components
    holders = {module.holder for module in model.modules() if isinstance(module, Experts)}
    barred = {
        parameter
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if not (
            (parameter.ndim == 2 and type(module) in (nn.Linear, nn.Embedding))
            or (parameter.ndim == 3 and module in holders)
        )
    }
    named = model.named_parameters()
    return {name: p for name, p in named if p not in barred and components[name] != "router"}


def _stored_forms(
    model: nn.Module, dtype: torch.dtype, quantize: str | None
) -> dict[Tensor, tuple[tuple[int, ...], torch.dtype]]:
    components = dissect(model).components
    forms: dict[Tensor, tuple[tuple[int, ...], torch.dtype]] = {}
    for name, weight in narrowable(model).items():
        if weight.requires_grad:
            continue
        *others, width = weight.shape
        own = FORMATS[quantize] if quantize and components[name] in HIDDEN else dtype
        if own == FORMATS["nf4"] and width % NF4_BLOCK:
            raise UserError(
                f"model.quantize=nf4 needs widths that divide by {NF4_BLOCK}, but {name} is "
                f"{list(weight.shape)}; use int8"
            )
        forms[weight] = (*others, stored_width(width, own)), own
    return forms


def _widen(model: nn.Module, _: nn.Module, __: object, embedded: Tensor) -> Tensor:
    """The residual stream has the dtype of the weights that learn."""
    return embedded.to(working_dtype(model))

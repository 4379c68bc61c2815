"""Holds frozen weights in 16, 8 or 4 bits, and expands each only while it is multiplied."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from moe_train.errors import UserError
from moe_train.models.components import dissect, working_dtype
from moe_train.models.moe.experts import Experts, is_adapter_tensor
from moe_train_kernels.precision import product_dtype
from moe_train_kernels.quantization import (
    FORMATS,
    NF4_BLOCK,
    expand,
    load_bitsandbytes,
    stored_width,
)

_EXPANDED_AT_ONCE = 2**20  # weights, on a CPU without gradients. They fit its cache
_scratch = threading.local()


class NarrowLinear(nn.Linear):
    """A linear layer whose weight has fewer bits than its inputs may have."""

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(product_dtype(inputs))
        if self.weight.requires_grad:  # the user of a loaded model has unfrozen it
            output = linear(inputs, self.weight.to(inputs.dtype))
        elif self._suits_blocks(inputs):
            output = self._in_blocks(inputs)
        else:
            output = _FrozenProduct.apply(inputs, self.weight)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _suits_blocks(self, inputs: Tensor) -> bool:
        """Return whether to expand a few rows at a time, which spares decoding a large copy."""
        is_expanded = self.weight.dtype != inputs.dtype
        is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        return is_expanded and inputs.is_cpu and is_eager_inference

    def _in_blocks(self, inputs: Tensor) -> Tensor:
        output = inputs.new_empty(*inputs.shape[:-1], self.out_features)
        is_large = self.in_features * self.out_features > 4 * _EXPANDED_AT_ONCE
        size = max(1, _EXPANDED_AT_ONCE // self.in_features) if is_large else self.out_features
        for rows, columns in zip(self.weight.split(size), output.split(size, -1), strict=True):
            columns.copy_(linear(inputs, _expanded_briefly(rows, inputs.dtype)))
        return output


def _expanded_briefly(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the rows in that dtype, valid until this thread's next call.

    New memory for every matrix and token would cost page faults, or else fragment the heap.
    """
    if not rows.is_floating_point():
        return expand(rows, dtype)
    size = rows.numel() * dtype.itemsize
    if len(getattr(_scratch, "bytes", ())) < size:
        with torch.inference_mode(False):
            _scratch.bytes = rows.new_empty(size, dtype=torch.uint8)
    expanded: Tensor = _scratch.bytes[:size].view(dtype).view(rows.shape).copy_(rows)
    return expanded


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


def narrowable(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that can be held in fewer bits if they are frozen, by name.

    Routers, norms and adapters cannot, nor can what a module of an unknown class holds.
    """
    components = dissect(model).components
    holders = {module.holder for module in model.modules() if isinstance(module, Experts)}
    barred = set()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            is_matrix = parameter.ndim == 2 and type(module) in (nn.Linear, nn.Embedding)
            is_stack = parameter.ndim == 3 and module in holders
            if not (is_matrix or is_stack):
                barred.add(parameter)
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter not in barred and components[name] != "router" and not is_adapter_tensor(name)
    }


def narrow(
    model: nn.Module, dtypes: Mapping[str, torch.dtype], stream_dtype: torch.dtype | None
) -> None:
    """Give some `narrowable` weights of an empty model a 16-bit dtype, or one of `FORMATS`.

    Args:
        stream_dtype: of the residual stream. None is for a run, whose engine decides it.
    """
    replacements = {
        model.get_parameter(name): _empty_weight(name, model.get_parameter(name).shape, dtype)
        for name, dtype in dtypes.items()
    }
    for path, module in list(model.named_modules()):
        weights = module.named_parameters(recurse=False)
        narrowed = {name: replacements[old] for name, old in weights if old in replacements}
        if narrowed and type(module) is nn.Linear:
            bias = module.bias
            module = NarrowLinear(module.in_features, module.out_features, device="meta")
            module.bias = bias
            model.set_submodule(path, module)
        if narrowed and type(module) is nn.Embedding:
            module.register_forward_hook(partial(_widen, model, stream_dtype))
        for name, weight in narrowed.items():
            module.register_parameter(name, weight)


def _empty_weight(name: str, shape: torch.Size, dtype: torch.dtype) -> nn.Parameter:
    *others, width = shape
    if dtype in FORMATS.values():
        require_quantization()
    if dtype == FORMATS["nf4"] and width % NF4_BLOCK:
        raise UserError(
            f"model.quantize=nf4 needs widths that divide by {NF4_BLOCK}, but {name} is "
            f"{list(shape)}; use int8"
        )
    empty = torch.empty(*others, stored_width(width, dtype), dtype=dtype, device="meta")
    return nn.Parameter(empty, requires_grad=False)


def _widen(
    model: nn.Module, dtype: torch.dtype | None, _: nn.Module, __: object, embedded: Tensor
) -> Tensor:
    if dtype is None:
        return embedded.to(working_dtype(model))
    is_as_loaded = any(parameter.dtype == dtype for parameter in model.parameters())
    return embedded.to(dtype) if is_as_loaded else embedded  # a user may have cast the model

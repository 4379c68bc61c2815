"""How a module holds a weight: as numbers, quantised, or outside the model.

The module that owns a parameter keeps these facts, since engines replace the parameter itself.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from moe_train.errors import UserError
from moe_train_kernels.formats import Encoding
from moe_train_kernels.matrices import Quantized, Weight, borrowed, decoded

# A module's attributes, each a dict by the name of one of its own parameters.
_ENCODINGS = "_weight_encodings"
_SUPPLIED = "_supplied_weights"


def weight_of(module: nn.Module, name: str) -> Weight:
    """Return what an op takes for one of a module's own parameters."""
    given: Weight | None = getattr(module, _SUPPLIED, {}).get(name)
    if given is not None:
        return given
    parameter: Tensor = getattr(module, name)
    encoding = getattr(module, _ENCODINGS, {}).get(name)
    if encoding is None:
        return parameter
    if parameter.is_floating_point():
        raise UserError(
            f"the {name} of this {type(module).__name__} is quantised, and something has cast its "
            "codes or added to them; to change it, load the model with merge=True"
        )
    return Quantized(parameter, encoding)


def learns(weight: Weight) -> TypeGuard[Tensor]:
    """Return whether a weight gets a gradient. Only a plain tensor can."""
    return isinstance(weight, Tensor) and weight.requires_grad


def set_encoding(module: nn.Module, name: str, encoding: Encoding) -> None:
    """Say that one of a module's own parameters has rows in that encoding."""
    setattr(module, _ENCODINGS, getattr(module, _ENCODINGS, {}) | {name: encoding})


def encodings(model: nn.Module) -> dict[str, Encoding]:
    """Return the encoding of each quantised parameter, by name."""
    return _entries(model, _ENCODINGS)


def supply(model: nn.Module, weights: Mapping[str, Weight]) -> None:
    """Have the ops take these weights in place of the named parameters, which lose their rows.

    `suppliable` names the parameters that can do without. Under expert parallelism, a weight has
    only this rank's experts.
    """
    by_parameter = {model.get_parameter(name): weight for name, weight in weights.items()}
    for module in model.modules():  # several may share a parameter
        parameters = module.named_parameters(recurse=False)
        if given := {name: by_parameter[own] for name, own in parameters if own in by_parameter}:
            setattr(module, _SUPPLIED, getattr(module, _SUPPLIED, {}) | given)
    for parameter in by_parameter:
        parameter.data = parameter.new_empty(0, *parameter.shape[1:])


def supplied(model: nn.Module) -> dict[str, Weight]:
    """Return the weights that stand in for parameters, by the parameters' names."""
    return _entries(model, _SUPPLIED)


def decode_weights(model: nn.Module) -> None:
    """Make each quantised or supplied weight of a model an ordinary frozen parameter, in fp32."""
    for name in encodings(model) | supplied(model):
        path, _, attribute = name.rpartition(".")
        with borrowed(weight_of(model.get_submodule(path), attribute)) as matrix:
            model.get_parameter(name).data = decoded(matrix, torch.float32).clone()
    for module in model.modules():
        vars(module).pop(_ENCODINGS, None)
        vars(module).pop(_SUPPLIED, None)


def weight_shapes(model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Return, for each parameter, the shape of the weight that it stands for."""
    outside = supplied(model)
    quantized = encodings(model)
    shapes: dict[Tensor, tuple[int, ...]] = {}
    for name, parameter in model.named_parameters():
        shape = gathered_shape(parameter)
        if name in outside:
            shape = tuple(outside[name].shape)
        elif name in quantized:
            shape = quantized[name].full_shape(shape)
        shapes[parameter] = shape
    return shapes


def gathered_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return a parameter's own shape, even if ZeRO-3 has left it empty."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _entries(model: nn.Module, attribute: str) -> dict[str, Any]:
    """Return the entries of all modules' dicts of that name, as `named_parameters` names them."""
    entries = {
        f"{path}.{name}".removeprefix("."): entry
        for path, module in model.named_modules()
        for name, entry in getattr(module, attribute, {}).items()
    }
    return {name: entries[name] for name, _ in model.named_parameters() if name in entries}

"""Builds the optimizer that a config names."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from moe_train.config.seams import OPTIMIZERS
from moe_train.config.training import OptimConfig
from moe_train.models.components import Anatomy, dissect
from moe_train.optim.matrices import Matrices, MatrixOptimizer


def make_optimizer(optim: OptimConfig, model: nn.Module) -> Optimizer:
    """Call it while the parameters still have their shapes."""
    anatomy, by_matrix = dissect(model), issubclass(OPTIMIZERS.load(optim.name), MatrixOptimizer)
    matrices = _hidden_matrices(model, anatomy, optim) if by_matrix else {}
    by_kind: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    stepped = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = _is_matrix(name, parameter)
            if name in anatomy.selected:
                selected = anatomy.layers[anatomy.selected[name]].stack.selected_experts
                decays = decays and selected is not None and selected.decays
            decay = optim.weight_decay * decays
            scale = optim.lr_scale.get(anatomy.components[name], 1)
            by_kind.setdefault((decay, scale, name in matrices), []).append(parameter)
            if name in matrices:
                stepped[name] = Matrices(matrices[name], decay, scale)
    groups: list[dict[str, Any]] = [
        {"params": own, "weight_decay": decay, "lr_scale": scale, "matrices": whole}
        for (decay, scale, whole), own in by_kind.items()
    ]
    return new_optimizer(optim, groups, stepped)


def new_optimizer(
    optim: OptimConfig, groups: list[dict[str, Any]], matrices: dict[str, Matrices]
) -> Optimizer:
    optimizer: Optimizer = OPTIMIZERS.build(optim.name, groups, **optim.arguments())
    optimizer.state.clear()  # an engine has yet to give the parameters memory, or to replace them
    if isinstance(optimizer, MatrixOptimizer):
        optimizer.matrices = matrices
    return optimizer


def _is_matrix(name: str, parameter: nn.Parameter) -> bool:
    return parameter.ndim > 1 and not name.endswith("bias")


def _hidden_matrices(
    model: nn.Module, anatomy: Anatomy, optim: OptimConfig
) -> dict[str, tuple[int, int]]:
    """The shape of each matrix in the parameters that a `MatrixOptimizer` steps."""
    shapes = {}
    for name, parameter in model.named_parameters():
        component = anatomy.components[name]
        if not _is_matrix(name, parameter) or component not in optim.matrices:
            continue
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if component == "other" and not (isinstance(module, nn.Linear) and name in anatomy.blocks):
            continue
        *_, rows, columns = parameter.shape
        is_halved = attribute == "gate_up_proj" and not getattr(module, "is_transposed", False)
        shapes[name] = rows // 2 if is_halved else rows, columns
    return shapes

"""Builds the optimizer that a config names."""

from typing import Any

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from moe_train.config.schema import OptimConfig
from moe_train.models.components import dissect
from moe_train.training.muon import Muon


def make_optimizer(optim: OptimConfig, model: nn.Module) -> Optimizer:
    """Call it while the parameters still have their shapes."""
    matrices = _hidden_matrices(model) if optim.name == "muon" else {}
    by_kind: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            by_kind.setdefault((parameter.ndim > 1, name in matrices), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": own, "weight_decay": optim.weight_decay * decays, "orthogonal": orthogonal}
        for (decays, orthogonal), own in by_kind.items()
    ]
    if optim.name == "sgd":
        return SGD(groups, optim.lr, momentum=optim.momentum)
    adamw: dict[str, Any] = {"lr": optim.lr, "betas": optim.betas, "eps": optim.eps, "fused": True}
    if optim.name == "muon":
        return Muon(groups, matrices, optim.muon_momentum, weight_decay=optim.weight_decay, **adamw)
    return AdamW(groups, **adamw)


def _hidden_matrices(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The shape of each matrix in the parameters that Muon steps."""
    anatomy, shapes = dissect(model), {}
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and anatomy.components[name] in ("attention", "mlp", "experts"):
            *_, rows, columns = parameter.shape
            halves = parameter.ndim == 3 and name.endswith("gate_up_proj")  # two matrices
            shapes[name] = rows // (1 + halves), columns
    return shapes
